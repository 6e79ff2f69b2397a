//! What a stuck unit waits for, as links that can be shown.

use itertools::Itertools;
use serde::Serialize;

use super::graph::{DependencyGraph, State};
use super::units::Subject;

#[derive(Debug, Serialize)]
pub struct Link {
    pub from: Subject,
    pub to: Subject,
    /// The configuration that blocks `from` until `to` is up; `None` where `from` needs `to` itself.
    pub configuration: Option<String>,
    pub request: Option<String>,
}

pub fn links(graph: &DependencyGraph<'_>, state: &State, dead: &[bool], unit: usize) -> Vec<Link> {
    let subject = |at: usize| graph.units[at].subject.clone();
    let need =
        |at| Link { from: subject(unit), to: subject(at), configuration: None, request: None };
    let mut links = Vec::from_iter(graph.missing(state, unit).map(need));
    let blocks = graph.blocks(unit, dead);
    let calls = blocks
        .iter()
        .flat_map(|block| block.gates.iter().map(|at| (&graph.gates[*at], block.write)));
    for (gate, write) in calls.unique_by(|(gate, _)| (&gate.hook.object.name, &gate.servers)) {
        let original = gate.hook.original();
        let outside =
            gate.servers.is_empty().then(|| Subject::new(original.kind, "", &original.name));
        links.extend(gate.servers.iter().map(|at| subject(*at)).chain(outside).map(|to| Link {
            from: subject(unit),
            to,
            configuration: Some(original.name.clone()),
            request: Some(write.request.shown()),
        }));
    }
    links
}

pub fn cycle_links(graph: &DependencyGraph<'_>, state: &State, cycle: &[usize]) -> Vec<Link> {
    let dead = graph.dead(state);
    let link = |(from, to): (&usize, &usize)| {
        links(graph, state, &dead, *from)
            .into_iter()
            .find(|link| link.to == graph.units[*to].subject)
    };
    cycle.iter().zip(cycle.iter().cycle().skip(1)).filter_map(link).collect()
}

//! The strongly connected components of who waits for whom.

use std::collections::{BTreeSet, VecDeque};

/// Units that all wait for each other.
pub struct Deadlock {
    pub members: BTreeSet<usize>,
    /// The shortest path from the first member back to itself.
    pub cycle: Vec<usize>,
}

pub fn deadlocks(waits: &[BTreeSet<usize>]) -> Vec<Deadlock> {
    // A search from each unit records the step by which it first reached every other unit.
    let search = |from: usize| {
        let mut came_from = vec![None; waits.len()];
        let mut queue = VecDeque::from([from]);
        while let Some(at) = queue.pop_front() {
            for next in &waits[at] {
                if came_from[*next].is_none() {
                    came_from[*next] = Some(at);
                    queue.push_back(*next);
                }
            }
        }
        came_from
    };
    let paths = Vec::from_iter((0..waits.len()).map(search));
    let deadlock = |first: usize| {
        let members = (0..waits.len())
            .filter(|at| paths[first][*at].is_some() && paths[*at][first].is_some());
        let members =
            Some(BTreeSet::from_iter(members)).filter(|members| members.first() == Some(&first))?;
        let back = std::iter::successors(paths[first][first], |at| {
            if *at == first { None } else { paths[first][*at] }
        });
        let mut cycle = Vec::from_iter(back);
        cycle.reverse();
        Some(Deadlock { members, cycle })
    };
    (0..waits.len()).filter_map(deadlock).collect()
}

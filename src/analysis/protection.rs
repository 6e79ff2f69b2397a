//! The guard's own work: `protection-incomplete`, `twin-stale` and `wait-shortened`.

use std::collections::{BTreeMap, BTreeSet};

use super::{Code, Context, Diagnosis, Finding, Severity, grouped};
use crate::model::annotations::{self, INLINED, TWIN_STATE, Unreadable};
use crate::model::conditions::{self, CONDITION};
use crate::model::installation::Installation;
use crate::model::stage::{Path, Stage};
use crate::model::twin_entry::original_name;
use crate::model::twin_state::{Maker, TwinState};
use crate::model::{Configuration, Entry, Gap, Key, Object, Role, Unchecked, timeouts};
use crate::plan;
use crate::shell::program;
use crate::text::first_few;

pub fn pairs(
    context: &Context<'_>,
    diagnoses: &[Diagnosis],
    unchecked: &mut Vec<Unchecked>,
) -> Vec<Finding> {
    let cluster = &context.snapshot.configurations;
    let repaired = plan::repaired_twins(cluster);
    let twinned = annotations::twinned(cluster);
    let marked = annotations::originals(cluster)
        .filter(|configuration| configuration.entries.iter().any(conditions::has_condition));
    let keys: BTreeSet<_> = twinned.chain(marked.map(|original| original.key.clone())).collect();

    let mut faults = Vec::new();
    // One that cannot be decoded is listed as unchecked already.
    for key in keys.iter().filter(|key| {
        cluster.get(key).is_none_or(|configuration| configuration.undecodable.is_none())
    }) {
        let twin_key = annotations::twin_key(key);
        let twin =
            cluster.get(&twin_key).map(|twin| &**twin).filter(|twin| annotations::is_ours(twin));
        let pair =
            Pair { context, key, original: cluster.get(key).map(|original| &**original), twin };
        let twin_state = twin.map(TwinState::read);
        let found = match (twin_state, pair.uninstalled().or_else(|| pair.incomplete())) {
            (Some(Err(Unreadable::Newer)), _) => {
                let why = "a newer webhook-guard wrote it; use that release";
                unchecked.push(Unchecked::new(Gap::Unreadable, format!("the twin of {key}"), why));
                continue;
            }
            (Some(Err(_)), None) => vec![Some(pair.damaged())],
            (Some(Ok(twin_state)), None) => {
                let due = repaired.get(&twin_key).map(|twin| &**twin);
                vec![
                    pair.unserved(&twin_state, diagnoses),
                    pair.lagging(&twin_state, due),
                    pair.shortened(&twin_state),
                ]
            }
            (_, incomplete) => vec![incomplete],
        };
        let object = Object::from(if pair.original.is_some() { key } else { &twin_key });
        faults
            .extend(found.into_iter().flatten().map(|fault| ((&key.name, fault), object.clone())));
    }
    grouped(faults).into_iter().map(|((_, fault), objects)| fault.about(objects)).collect()
}

struct Pair<'a> {
    context: &'a Context<'a>,
    key: &'a Key,
    original: Option<&'a Configuration>,
    twin: Option<&'a Configuration>,
}

impl Pair<'_> {
    fn uninstalled(&self) -> Option<Finding> {
        let all =
            Vec::from_iter(self.original?.entries.iter().flat_map(conditions::guard_conditions));
        if !all.iter().all(|expression| self.context.snapshot.has_lapsed(expression)) {
            return None;
        }
        let user = Installation::named_in(all.first()?)?.user();
        Some(
            Finding::new(
                Code::TwinStale,
                Severity::Warning,
                "Its guard was uninstalled, and left its condition.",
            )
            .evidence([format!(
                "the condition holds only while {user} has the guard's ClusterRole, and it has not"
            )])
            .consequences(["every request goes to the webhook, and nothing is protected".into()])
            .cure(
                "Install the guard again, or remove what it left:",
                [format!("{} release --all{}", program(), self.context.commands.flags)],
            ),
        )
    }

    /// What happens to its critical requests if nothing serves them.
    fn skipped(&self) -> String {
        let mut asked = self
            .original
            .iter()
            .flat_map(|original| &original.entries)
            .flat_map(Installation::all_in);
        let caveat = if asked
            .any(|installation| !self.context.snapshot.installations.contains_key(&installation))
        {
            ", unless the guard's ClusterRoleBinding is gone, which could not be checked"
        } else {
            ""
        };
        format!("critical requests skip the webhook even while it is healthy{caveat}")
    }

    fn incomplete(&self) -> Option<Finding> {
        let fault = |severity, summary| Finding::new(Code::ProtectionIncomplete, severity, summary);
        let twin_name = annotations::twin_key(self.key).name;
        let Some(original) = self.original else {
            // `render` prints a twin by itself, for Git to apply beside a vendor's chart.
            return self.context.snapshot.is_live.then(|| {
                fault(Severity::Warning, "It is the twin of a configuration that does not exist.")
                    .evidence([format!("there is no {}", self.key.name)])
                    .cure("Install the original, or remove the twin:", [self.run("release")])
            });
        };
        let conditioned = original.entries.iter().filter(|entry| conditions::has_condition(entry));
        if self.twin.is_none() {
            // A vendor's chart may ship the condition, and other manifests the twin.
            let severity =
                if self.context.snapshot.is_live { Severity::Error } else { Severity::Warning };
            return Some(
                self.mend(
                    fault(severity, "It has the guard's condition, but no twin.")
                        .evidence([format!(
                            "{} leaves critical requests to {twin_name}, which was not found",
                            first_few(conditioned.map(|entry| &entry.name), 4)
                        )])
                        .consequences([self.skipped(), "they leave no trace".into()]),
                ),
            );
        }
        let scope =
            self.context.snapshot.twin_state(self.key).map(|twin_state| twin_state.in_force());
        let is_wanted = |entry: &&Entry| scope.as_ref().is_none_or(|scope| scope.is_for(entry));
        let bare = original
            .entries
            .iter()
            .filter(is_wanted)
            .filter(|entry| !conditions::has_condition(entry));
        let bare =
            Some(Vec::from_iter(bare.map(|entry| &entry.name))).filter(|bare| !bare.is_empty())?;
        let bare = first_few(bare, 4);
        let fault = fault(Severity::Warning, "It has a twin, but lacks the guard's condition.")
            .evidence([format!(
                "{twin_name} exists, and there is no matchCondition {CONDITION} on {bare}"
            )])
            .consequences([
                "critical requests still depend on the webhook, and may reach it twice".into(),
            ]);
        Some(self.mend(fault))
    }

    fn damaged(&self) -> Finding {
        self.mend(
            Finding::new(Code::TwinStale, Severity::Warning, "No guard can serve its twin.")
                .evidence([format!("the twin's annotation {TWIN_STATE} is missing or damaged")])
                .consequences([self.skipped()]),
        )
    }

    fn unserved(&self, twin_state: &TwinState, diagnoses: &[Diagnosis]) -> Option<Finding> {
        let original = self.original?;
        let twin = Object::from(&self.twin?.key);
        let skipped = self.skipped();
        let undo = || self.run("rescue --undo");
        let warning = |summary| Finding::new(Code::TwinStale, Severity::Warning, summary);
        match twin_state.position.stage {
            Stage::Skipped => {
                let fault = warning("It was rescued despite its denials.").consequences([skipped]);
                return Some(fault.cure("Once the webhook is mended, undo that:", [undo()]));
            }
            Stage::Rescued if twin_state.made_by == Maker::Rescue => {
                let fault = warning("No guard serves its twin.")
                    .evidence([format!(
                        "`rescue` made {}, and no guard has taken it over",
                        twin.name
                    )])
                    .consequences([
                        "if the webhook's address or CA changes, critical requests will skip it"
                            .into(),
                    ]);
                return Some(fault.cure(
                    "Install the guard. Or, once the webhook is mended, undo the rescue:",
                    [undo()],
                ));
            }
            Stage::Split if twin_state.settings.address.is_none() => {
                let fault = warning("No guard serves its twin.")
                    .evidence([format!(
                        "`render` made {}, and no guard has taken it over",
                        twin.name
                    )])
                    .consequences([skipped]);
                let cure = format!(
                    "List {} under a guard's cluster.protect, or undo the change:",
                    self.key.name
                );
                return Some(fault.cure(cure, [self.run("release")]));
            }
            _ => {}
        }
        let of_twin =
            diagnoses.iter().filter(|d| d.target.role == Role::Guard && d.target.object == twin);
        let cause =
            of_twin.flat_map(|d| &d.faults).find(|fault| fault.severity == Severity::Error)?;
        let is_inline = original.annotations.contains_key(INLINED);
        let summary = "The guard that should serve its twin is down or untrusted.";
        let cure = "Start the guard again. If it was removed on purpose, undo its change:";
        let fault = Finding::new(Code::TwinStale, Severity::Error, summary)
            .evidence([format!("{}: {}", twin.name, cause.summary)])
            .evidence(cause.evidence.clone())
            .consequences([skipped])
            .consequences(
                is_inline
                    .then(|| "under inline, every other request fails by the failurePolicy".into()),
            );
        Some(fault.cure(cure, [self.run("release")]))
    }

    /// `due` is the twin as a guard would rewrite it.
    fn lagging(&self, twin_state: &TwinState, due: Option<&Configuration>) -> Option<Finding> {
        let live = &self.twin?.entries;
        let due = &due?.entries;
        let find = |list: &'_ [Entry], name: &str| list.iter().position(|entry| entry.name == name);
        let mut evidence = Vec::new();
        for entry in due {
            match find(live, &entry.name).map(|at| differences(&live[at], entry)) {
                None => evidence.push(format!("the twin lacks the entry {}", entry.name)),
                Some(fields) if fields.is_empty() => {}
                Some(fields) => {
                    evidence.push(format!("{} differs in {}", entry.name, fields.join(", ")))
                }
            }
        }
        let extra = live.iter().filter(|entry| find(due, &entry.name).is_none());
        evidence.extend(extra.map(|entry| format!("{} has no counterpart any more", entry.name)));
        if evidence.is_empty() && live.iter().zip(due).any(|(live, due)| live.name != due.name) {
            evidence.push("its entries are in another order".into());
        }
        if evidence.is_empty() {
            return None;
        }
        let is_astray = |entry: &Entry| {
            twin_state.path(original_name(&entry.name)) == Path::Direct
                && find(live, &entry.name)
                    .is_some_and(|at| live[at].client_config != entry.client_config)
        };
        if due.iter().any(is_astray) {
            let summary = "Its twin has another address or CA than it has.";
            let fault = Finding::new(Code::TwinStale, Severity::Error, summary).evidence(evidence);
            return Some(self.mend(fault.consequences([self.skipped()])));
        }
        let fault = Finding::new(Code::TwinStale, Severity::Warning, "Its twin lags behind it.")
            .evidence(evidence)
            .consequences([
                "the webhook gets other critical requests than its owner asked for".into()
            ]);
        Some(match twin_state.made_by {
            Maker::Render => fault.cure("Render it again, and ship that:", [self.run("render")]),
            Maker::Guard | Maker::Rescue => self.mend(fault),
        })
    }

    fn shortened(&self, twin_state: &TwinState) -> Option<Finding> {
        let cuts = timeouts::cuts(self.original?, self.twin?, twin_state);
        if cuts.is_empty() {
            return None;
        }
        let cure = match cuts.iter().any(|cut| cut.is_by_max_wait) {
            true if twin_state.made_by == Maker::Render => {
                "If it can be that slow, render its twin again with a --config that has no maxWait."
            }
            true => "If it can be that slow, raise or remove maxWait.",
            false => {
                "If it can be that slow, take these resources out of its rules, or protect fewer mutating webhooks on them."
            }
        };
        let summary = "Its twin waits less than its own timeout.";
        let fault = Finding::new(Code::WaitShortened, Severity::Warning, summary);
        Some(fault.evidence(cuts.iter().map(ToString::to_string)).cure(cure, []))
    }

    fn mend(&self, fault: Finding) -> Finding {
        fault
            .cure("A guard that lists it mends this by itself. Without one:", [self.run("rescue")])
            .cure("Or remove the protection:", [self.run("release")])
    }

    fn run(&self, verb: &str) -> String {
        self.context.commands.guard(verb, [&Object::from(self.key)])
    }
}

/// Manifests leave out what the apiserver would fill in, so both sides get the defaults.
fn differences(live: &Entry, due: &Entry) -> Vec<String> {
    let fields = |entry: &Entry| {
        let mut value = serde_json::to_value(entry).unwrap_or_default();
        let rules = value.get_mut("rules").and_then(|rules| rules.as_array_mut());
        for rule in rules.into_iter().flatten().filter_map(|rule| rule.as_object_mut()) {
            rule.entry("scope").or_insert("*".into());
        }
        let is_default = |value: &serde_json::Value| {
            value == "Equivalent"
                || value == "Never"
                || value.as_object().is_some_and(|map| map.is_empty())
        };
        let fields = value.as_object().cloned().unwrap_or_default().into_iter();
        fields.filter(|(_, value)| !is_default(value)).collect::<BTreeMap<_, _>>()
    };
    let live = fields(live);
    let due = fields(due);
    let keys: BTreeSet<_> = live.keys().chain(due.keys()).collect();
    keys.into_iter().filter(|key| live.get(*key) != due.get(*key)).cloned().collect()
}

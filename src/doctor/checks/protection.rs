//! The guard's own work: `protection-incomplete`, `twin-stale` and `unclaimed-namespace`.

use std::collections::{BTreeMap, BTreeSet};

use super::{Context, Diagnosis, grouped, some};
use crate::doctor::callee::Role;
use crate::doctor::report::Code;
use crate::doctor::{Finding, Gap, Object, Severity, Unchecked};
use crate::k8s::{Configuration, Entry, Key};
use crate::policy::presets::claimable;
use crate::protect::marks::{self, CONDITION, INLINED, Maker, RECORD, Record, Unreadable};
use crate::protect::plan::{self, Intent, Wanted};
use crate::text::shell_word;

pub fn pairs(
    context: &Context<'_>,
    diagnoses: &[Diagnosis],
    unchecked: &mut Vec<Unchecked>,
) -> Vec<Finding> {
    let cluster = &context.facts.configurations;
    let twinned = cluster.values().filter_map(|twin| marks::original_key(twin));
    let marked = cluster
        .values()
        .filter(|c| !marks::is_ours(c) && c.entries.iter().any(marks::has_condition));
    let keys: BTreeSet<_> = twinned.chain(marked.map(|original| original.key.clone())).collect();
    // What a guard would make of each twin, by the twin's own record.
    let intents = keys.iter().map(|key| (key.clone(), Intent::Keep)).collect();
    let steps = plan::plan(cluster, &Wanted { intents, ..Wanted::default() });
    let writes = steps.into_iter().filter_map(|step| step.write);
    let due: BTreeMap<_, _> =
        writes.map(|write| (write.object.key.clone(), write.object)).collect();

    let mut faults = Vec::new();
    for key in &keys {
        let twin = cluster.get(&marks::twin_key(key)).filter(|twin| marks::is_ours(twin));
        let pair = Pair {
            context,
            key,
            original: cluster.get(key).map(|c| &**c),
            twin: twin.map(|c| &**c),
        };
        let found = match twin.map(|twin| marks::read::<Record>(twin, RECORD)) {
            Some(Err(Unreadable::Newer)) => {
                let why = "a newer webhook-guard wrote it; use that release";
                unchecked.push(Unchecked::new(Gap::Unreadable, format!("the twin of {key}"), why));
                continue;
            }
            Some(Err(_)) => vec![pair.incomplete().unwrap_or_else(|| pair.damaged())],
            Some(Ok(record)) => match pair.incomplete() {
                Some(fault) => vec![fault],
                None => {
                    let due = due.get(&marks::twin_key(key));
                    pair.unserved(&record, diagnoses)
                        .into_iter()
                        .chain(pair.lagging(&record, due))
                        .collect()
                }
            },
            None => Vec::from_iter(pair.incomplete()),
        };
        let object =
            Object::from(&if pair.original.is_some() { key.clone() } else { marks::twin_key(key) });
        faults.extend(found.into_iter().map(|fault| ((&key.name, fault), object.clone())));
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
    fn incomplete(&self) -> Option<Finding> {
        let fault = |severity, summary| Finding::new(Code::ProtectionIncomplete, severity, summary);
        let twin_name = marks::twin_key(self.key).name;
        let Some(original) = self.original else {
            // `render` prints a twin by itself, for Git to apply beside a vendor's chart.
            return self.context.facts.is_live.then(|| {
                fault(Severity::Warning, "It is the twin of a configuration that does not exist.")
                    .seen([format!("there is no {}", self.key.name)])
                    .cure("Install the original, or remove the twin:", [self.run("release")])
            });
        };
        let names = |with: bool| {
            let entries =
                original.entries.iter().filter(|entry| marks::has_condition(entry) == with);
            entries.map(|entry| entry.name.as_str()).collect::<Vec<_>>()
        };
        if self.twin.is_none() {
            // A vendor's chart may ship the condition, and other manifests the twin.
            let severity =
                if self.context.facts.is_live { Severity::Error } else { Severity::Warning };
            return Some(self.mend(
                fault(severity, "It has the guard's condition, but no twin.")
                    .seen([format!("{} leaves critical requests to {twin_name}, which was not found", some(names(true), 4))])
                    .so(["critical requests skip the webhook even while it is healthy, and leave no trace".into()]),
            ));
        }
        let bare = Some(names(false)).filter(|bare| !bare.is_empty())?;
        Some(
            self.mend(
                fault(Severity::Warning, "It has a twin, but lacks the guard's condition.")
                    .seen([format!(
                        "{twin_name} exists, and there is no matchCondition {CONDITION} on {}",
                        some(bare, 4)
                    )])
                    .so(["critical requests still depend on the webhook, and may reach it twice"
                        .into()]),
            ),
        )
    }

    fn damaged(&self) -> Finding {
        self.mend(
            Finding::new(Code::TwinStale, Severity::Warning, "No guard can serve its twin.")
                .seen([format!("the twin's annotation {RECORD} is damaged")]),
        )
    }

    fn unserved(&self, record: &Record, diagnoses: &[Diagnosis]) -> Option<Finding> {
        let (original, twin) = (self.original?, Object::from(&self.twin?.key));
        let skipped = "critical requests skip the webhook even while it is healthy".to_owned();
        if record.settings.address.is_none() {
            let maker = if record.made_by == Maker::Render { "render" } else { "rescue" };
            return Some(
                Finding::new(Code::TwinStale, Severity::Warning, "No guard serves its twin.")
                    .seen([format!("`{maker}` made {}, and no guard has taken it over", twin.name)])
                    .so([skipped])
                    .cure(
                        format!("List {} under a guard's cluster.protect. Or, once the webhook is mended, undo the change:", self.key.name),
                        [self.run("release")],
                    ),
            );
        }
        let of_twin =
            diagnoses.iter().filter(|d| d.callee.role == Role::Guard && d.callee.object == twin);
        let cause =
            of_twin.flat_map(|d| &d.faults).find(|fault| fault.severity == Severity::Error)?;
        let is_inline = original.annotations.contains_key(INLINED);
        Some(
            Finding::new(
                Code::TwinStale,
                Severity::Error,
                "The guard that should serve its twin is down or untrusted.",
            )
            .seen([format!("{}: {}", twin.name, cause.summary)])
            .seen(cause.evidence.clone())
            .so([skipped])
            .so(is_inline
                .then(|| "under inline, every other request fails by the failurePolicy".into()))
            .cure(
                "Start the guard again. If it was removed on purpose, undo its change:",
                [self.run("release")],
            ),
        )
    }

    /// `due` is the twin as a guard would rewrite it.
    fn lagging(&self, record: &Record, due: Option<&Configuration>) -> Option<Finding> {
        let (live, due) = (&self.twin?.entries, &due?.entries);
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
        let fault = Finding::new(Code::TwinStale, Severity::Warning, "Its twin lags behind it.")
            .seen(evidence)
            .so(["the webhook gets other critical requests than its owner asked for".into()]);
        Some(match record.made_by {
            Maker::Render => fault.cure("Render it again, and ship that:", [self.run("render")]),
            Maker::Guard | Maker::Rescue => self.mend(fault),
        })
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
    let (live, due) = (fields(live), fields(due));
    let keys: BTreeSet<_> = live.keys().chain(due.keys()).collect();
    keys.into_iter().filter(|key| live.get(*key) != due.get(*key)).cloned().collect()
}

/// Only rules that are in force count: those of twins, and of a config that doctor was given.
pub fn unclaimed(context: &Context<'_>) -> Option<Finding> {
    let facts = context.facts;
    let mut trusting = Vec::new();
    for original in facts.originals() {
        let Some(record) = facts.record(&original.key) else { continue };
        let rules =
            original.entries.iter().map(|e| record.settings.scope.rules_for(&e.client_config));
        trusting.extend(rules.map(|rules| (Some(Object::from(&original.key)), rules)));
    }
    if let Some(file) = &context.criteria.config {
        // A static route knows no cluster, so its `cni` does not narrow.
        trusting.push((
            None,
            if file.routes.is_empty() { context.rules.clone() } else { file.rules(None) },
        ));
    }
    let (mut absent, mut configurations) = (BTreeMap::new(), Vec::new());
    for (object, rules) in trusting.iter().filter(|_| facts.has_all_namespaces) {
        for rule in &rules.0 {
            for namespace in claimable(rule).filter(|name| !facts.namespaces.contains_key(*name)) {
                absent.entry(namespace).or_insert(rule.name.as_str());
                configurations.extend(object.clone());
            }
        }
    }
    if absent.is_empty() {
        return None;
    }
    let summary = format!(
        "The guard's rules trust a namespace that does not exist: {}.",
        some(absent.keys(), 3)
    );
    let by_rule = grouped(absent.iter().map(|(namespace, rule)| (rule, namespace)));
    let create = |name: &&str| match name.starts_with('-') {
        true => None,
        false => {
            Some(context.commands.kubectl("", &format!("create namespace {}", shell_word(name))))
        }
    };
    Some(
        Finding::new(Code::UnclaimedNamespace, Severity::Warning, summary)
            .about(configurations)
            .about(absent.keys().map(|name| Object { kind: "Namespace", name: (*name).into() }))
            .seen(by_rule.into_iter().map(|(rule, names)| format!("the rule {rule}: {}", some(names, 8))))
            .so(["whoever may create namespaces can claim it, and get past a webhook that is down".into()])
            .cure(
                "Name only your own CNI in critical.presets and drop the rules you do not need, or claim each yourself:",
                absent.keys().filter_map(create),
            ),
    )
}

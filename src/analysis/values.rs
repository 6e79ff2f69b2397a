//! The change to a guard's settings that `status`, `doctor` and `drill` suggest, as values for the chart.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use crate::model::coverage::{Coverage, Discover, Named};
use crate::model::twin_state::Mode;
use crate::policy::Rule;

pub const HOW_TO_APPLY: &str = "Save this as FILE, and run `helm upgrade RELEASE CHART --reuse-values --values FILE`. Without the chart, add it to the guard's config, where every key but `critical` goes under `cluster`:";

/// What must be added. It only ever adds to what the guard protects.
#[derive(Default)]
pub struct Addition {
    /// To be named under `protect`, which makes their namespaces critical.
    pub names: BTreeSet<String>,
    /// The protection must hold even when no guard is running.
    pub is_split: bool,
    /// Those that need their lifeline back.
    pub lifelines: BTreeSet<String>,
    pub namespaces: BTreeSet<String>,
}

impl Addition {
    pub fn applied_to(&self, before: &Coverage) -> Coverage {
        let mut after = before.clone();
        // With no guard yet, the chart's default is the place to start from.
        if before.named.is_empty() {
            after.discover.get_or_insert_with(Discover::default);
        }
        let is_off = |name: &&String| !before.wants_lifeline(name);
        for name in self.lifelines.iter().filter(is_off) {
            match before.named(name) {
                Some(_) => item(&mut after, name).lifeline = true,
                None => after.lifeline = true,
            }
        }
        for name in &self.names {
            let is_named = before.named(name).is_some();
            let named = item(&mut after, name);
            named.own_namespace |= !is_named;
            named.mode = match named.mode {
                Mode::Observe | Mode::Standby if self.is_split => Mode::Split,
                Mode::Observe => Mode::Standby,
                kept => kept,
            };
        }
        let rule = Rule::for_namespaces("", self.namespaces.iter().map(String::as_str));
        after.policy.critical.rules.extend(rule);
        after
    }

    /// One line of JSON. Helm replaces a list whole, so each list repeats what it holds now.
    /// `None` where nothing changes.
    pub fn values(&self, before: &Coverage) -> Option<String> {
        let after = self.applied_to(before);
        let mut values = Map::new();
        if after.named != before.named {
            let items = after.named.iter().map(|named| item_values(named, &after));
            values.insert("protect".into(), items.collect());
        }
        if after.lifeline != before.lifeline {
            values.insert("lifeline".into(), true.into());
        }
        if after.policy != before.policy {
            values.insert("critical".into(), json!({"rules": after.policy.critical.rules}));
        }
        if values.is_empty() {
            return None;
        }
        // Listing a name would otherwise turn the chart's discovery off.
        values.extend(after.discover.map(|discover| ("discover".into(), json!(discover))));
        Some(Value::from(values).to_string())
    }
}

/// The item with exactly this name. A new one starts from what applies to that name now.
fn item<'a>(coverage: &'a mut Coverage, name: &str) -> &'a mut Named {
    let at = coverage.named.iter().position(|named| named.name == name).unwrap_or_else(|| {
        let discovered = || Named {
            name: String::new(),
            mode: coverage.mode(name).unwrap_or_default(),
            own_namespace: coverage.own_namespace,
            critical: None,
            lifeline: coverage.lifeline,
            other_values: Map::new(),
        };
        let now = coverage.named(name).cloned().unwrap_or_else(discovered);
        coverage.named.push(Named { name: name.into(), ..now });
        coverage.named.len() - 1
    });
    &mut coverage.named[at]
}

fn item_values(named: &Named, coverage: &Coverage) -> Value {
    let mut values = Value::from(named.other_values.clone());
    values["name"] = json!(named.name);
    values["mode"] = json!(named.mode);
    if named.own_namespace != coverage.own_namespace {
        values["ownNamespace"] = named.own_namespace.into();
    }
    if named.lifeline != coverage.lifeline {
        values["lifeline"] = named.lifeline.into();
    }
    if let Some(critical) = &named.critical {
        values["critical"] = json!(critical);
    }
    values
}

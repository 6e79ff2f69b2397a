//! Turns the names and flags that a person gave into configurations, or into an error that suggests
//! what was meant.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{Error, Rescue};
use crate::analysis::known_resources;
use crate::k8s::{detect, within};
use crate::model::annotations;
use crate::model::matching::split_subresource;
use crate::model::twin_state::Maker;
use crate::operations::Notice;
use crate::policy::Patterns;
use crate::policy::allowance::Allowance;
use crate::text::{nearest, printable};

impl Rescue<'_> {
    /// Each name is a configuration's, or an entry's.
    pub async fn pick(&mut self, names: &[String]) -> Result<(), Error> {
        let mut failing = None;
        for name in names {
            let holders = self.session.holders_of_entry(name);
            match self.session.find(std::slice::from_ref(name)) {
                Ok(_) => self.names.extend([name.clone()]),
                Err(error) if holders.is_empty() => return Err(error.into()),
                Err(_) => {
                    if holders.len() > 1 && failing.is_none() {
                        failing = Some(self.diagnose().await?.broken());
                    }
                    let (chosen, why) =
                        choose(name, &holders, &failing.clone().unwrap_or_default())
                            .map_err(Error::Input)?;
                    (self.notify)(Notice::Found(&why));
                    self.names.extend(chosen);
                }
            }
        }
        let is_rendered = |key: &&_| {
            self.session.twin_state(key).is_some_and(|twin| twin.made_by == Maker::Render)
        };
        match self.keys()?.iter().find(is_rendered) {
            Some(key) if !self.flags.allowances.is_empty() => Err(Error::Input(format!(
                "the fail-open copy of {key} comes from `render`, so its rules belong to Git; add the rule to a config, and render it again"
            ))),
            _ => Ok(()),
        }
    }

    pub(super) async fn check_namespaces(&self) -> Result<(), Error> {
        let also = &self.flags.also;
        let is_name = |name: &&str| {
            !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
        };
        let names = also.iter().map(String::as_str).filter(is_name).collect();
        let existing = detect::namespaces(&self.session.client, names).await?;
        match also.iter().find(|name| *name == "default" || !existing.contains(*name)) {
            Some(name) if name == "default" => Err(Error::Input("--also default would let everybody past the webhook; move what must start to a namespace of its own".into())),
            Some(name) => Err(Error::Input(format!("--also: there is no namespace \"{}\", and whoever made it would get past the webhook; give one existing name for each --also", printable(name)))),
            None => Ok(()),
        }
    }

    /// A resource without its API group would match nothing, and free nothing.
    pub(super) async fn check_resources(&self) -> Result<(), Error> {
        let rules = self.flags.allowances.iter().filter_map(|allowance| match allowance {
            Allowance::Rule(rule) => rule.resources.as_ref(),
            _ => None,
        });
        let given = rules.flat_map(Patterns::iter).filter(|pattern| pattern.prefix().is_none());
        let ungrouped = Vec::from_iter(
            given
                .map(|pattern| split_subresource(pattern.as_str()).0)
                .filter(|resource| !resource.contains('.')),
        );
        if ungrouped.is_empty() {
            return Ok(());
        }
        let core = within(10, self.session.client.list_core_api_resources("v1")).await?.resources;
        let Some(unknown) =
            ungrouped.into_iter().find(|name| core.iter().all(|resource| resource.name != *name))
        else {
            return Ok(());
        };
        let entries = annotations::originals(&self.session.cluster).flat_map(|live| &live.entries);
        let of_webhooks = Vec::from_iter(
            entries.flat_map(|entry| entry.matcher().rules).flat_map(|rule| rule.spelled_out().1),
        );
        let known = core
            .iter()
            .map(|resource| &*resource.name)
            .chain(of_webhooks.iter().map(String::as_str));
        let known = known
            .chain(known_resources().map(|resource| -> &str { resource }))
            .filter(|resource| !resource.contains(['/', '*']));
        let hint = nearest(unknown, known)
            .first()
            .map(|near| format!(" Did you mean {near}?"))
            .unwrap_or_default();
        Err(Error::Input(format!(
            "--allow: there is no resource \"{}\" in the core API group.{hint} Write the plural with its group, as in deployments.apps",
            printable(unknown)
        )))
    }
}

/// Chooses which of the configurations with this entry to rescue, and returns a sentence that says
/// why.
fn choose(
    entry: &str,
    holders: &BTreeSet<String>,
    failing: &BTreeSet<String>,
) -> Result<(BTreeSet<String>, String), String> {
    let entry = printable(entry);
    let all = holders.iter().join(", ");
    if holders.len() == 1 {
        return Ok((holders.clone(), format!("{entry} is an entry of {all}")));
    }
    let chosen = holders & failing;
    if chosen.is_empty() {
        return Err(format!(
            "{all} each have an entry {entry}, and none is seen to fail; give the configuration's name"
        ));
    }
    let why = format!(
        "{all} each have an entry {entry}, so this rescues those that are failing: {}",
        chosen.iter().join(", ")
    );
    Ok((chosen, why))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_entry_selects_those_that_fail_and_never_guesses() {
        let set = |names: &[&str]| BTreeSet::from_iter(names.iter().map(|name| name.to_string()));
        let chosen =
            |holders, failing| choose("e", &set(holders), &set(failing)).map(|(chosen, _)| chosen);
        assert_eq!(chosen(&["a"], &[]), Ok(set(&["a"])));
        assert_eq!(chosen(&["a", "b", "c"], &["b", "c", "other"]), Ok(set(&["b", "c"])));
        assert!(chosen(&["a", "b"], &["other"]).unwrap_err().contains("a, b each have"));
    }
}

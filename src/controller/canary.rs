//! Sends the dry run that only the canary matches. Only the guard's own reply proves that the
//! apiserver reached it.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;

use itertools::Itertools;
use kube::Client;

use super::dry_run::DryRun;
use crate::admission::reply::{CANARY_REACHED, QUIET_CANARY};
use crate::config::Cluster;
use crate::k8s::ApiError;
use crate::model::annotations::{Address, CANARY};
use crate::plan;

/// Whether the apiserver reaches the guard.
#[derive(Clone, Default)]
pub struct Reach {
    /// The last address that a canary came back from.
    pub reached: Option<Address>,
    /// What became of the last canary.
    pub last: Option<Result<(), String>>,
    /// For each recent canary that the apiserver tried to deliver, whether it reached the guard.
    recent: VecDeque<bool>,
    is_intermittent: bool,
    /// Few canaries are sent while no twin calls the guard, so the result may be out of date.
    pub is_stale: bool,
    /// For each apiserver that can be called directly, whether its last canary reached the guard.
    pub by_apiserver: BTreeMap<SocketAddr, bool>,
}

/// How many canaries must succeed in a row. An apiserver may rotate among the guard's addresses,
/// and one of them may be on a dead node.
pub const IN_A_ROW: usize = 4;
const RECENT: usize = 20;
/// A restart of the guard causes one run of lost canaries. This many runs mean that only some calls
/// get through.
const RUNS: usize = 3;

const UNREACHED: &str = "the apiserver's call does not reach the guard; check cluster.advertise, and any firewall between the control plane and the guard's port";

impl Reach {
    pub fn record(&mut self, address: &Address, result: Result<(), String>) {
        if result.is_ok() {
            self.reached = Some(address.clone());
        }
        self.recent.extend(came_back(&result));
        self.recent.drain(..self.recent.len().saturating_sub(RECENT));
        let runs = self.recent.iter().dedup().filter(|came_back| !**came_back).count();
        let is_mixed = !self.recent.iter().all_equal();
        self.is_intermittent = runs >= RUNS || self.is_intermittent && is_mixed;
        self.last = Some(result);
    }

    pub fn has_recent_loss(&self) -> bool {
        self.recent.contains(&false)
    }

    /// A canary that could not even be sent is no loss, once one has come back from this address.
    pub fn verdict(&self, address: Option<&Address>) -> plan::Reach {
        let is_lost = self.recent.back() == Some(&false) || self.partial_loss().is_some();
        match &self.last {
            _ if self.reached.as_ref() == address && is_lost => plan::Reach::Lost,
            _ if self.reached.as_ref() == address => plan::Reach::Reached,
            Some(Err(_)) => plan::Reach::NeverReached,
            Some(Ok(())) | None => plan::Reach::Untried,
        }
    }

    /// Says so where some apiservers reach the guard and others do not.
    pub fn partial_loss(&self) -> Option<String> {
        let lost = self
            .by_apiserver
            .iter()
            .filter(|(_, came_back)| !**came_back)
            .map(|(address, _)| address);
        let who = match lost.format(" and ").to_string() {
            lost if !lost.is_empty() && self.by_apiserver.values().any(|came_back| *came_back) => {
                format!("the apiserver at {lost} does not reach the guard, though others do")
            }
            _ if self.is_intermittent => {
                "only some of the apiservers' calls reach the guard".into()
            }
            _ => return None,
        };
        Some(format!(
            "{who}, so bypasses are not listed one by one, and in the mode split some critical requests skip a healthy webhook; check the path from each apiserver to the guard's port"
        ))
    }
}

/// `None` where the apiserver may never have called the guard.
pub fn came_back(result: &Result<(), String>) -> Option<bool> {
    (result.as_ref().err().is_none_or(|why| why == UNREACHED)).then_some(result.is_ok())
}

/// Sends `count`, up to the first that fails, and returns what became of them.
///
/// A quiet canary is admitted with a warning. It can be missed because a later webhook hangs or a
/// proxy drops the warning, so a miss is checked again with canaries that the guard denies.
pub async fn send(
    client: &Client,
    cluster: &Cluster,
    mut count: usize,
    is_quiet: bool,
) -> Vec<Result<(), String>> {
    let labels = [(CANARY, &*cluster.name), (QUIET_CANARY, "")];
    let dry_run = |labels| DryRun { labels, seconds: 5, closes_connection: true };
    let mut results = Vec::new();
    while is_quiet && results.len() < count {
        if !dry_run(&labels).is_warned(client, cluster, CANARY_REACHED).await {
            // After a miss, one success may only mean that it was another address's turn.
            count = results.len() + IN_A_ROW;
            break;
        }
        results.push(Ok(()));
    }
    while results.len() < count && results.last().is_none_or(Result::is_ok) {
        results.push(interpret(dry_run(&labels[..1]).refusal(client, cluster).await));
    }
    results
}

fn interpret(refusal: Option<ApiError>) -> Result<(), String> {
    match refusal {
        Some(ApiError::Webhook(message)) if message.contains(CANARY_REACHED) => Ok(()),
        // The canary is the first webhook and fails open, so a request that got further missed the guard.
        None | Some(ApiError::Refused(_) | ApiError::Webhook(_)) => Err(UNREACHED.into()),
        Some(error @ ApiError::Away(_)) => Err(format!(
            "the apiserver has not reached the guard ({error}); if this lasts, check that the guard's port is open to the control plane, and that cluster.advertise is right"
        )),
        Some(error) => Err(format!("the guard's test call to itself cannot be sent: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn answered(code: u16, message: &str) -> Result<(), String> {
        let status = serde_json::from_value(json!({"code": code, "message": message})).unwrap();
        interpret(Some(kube::Error::Api(status).into()))
    }

    #[test]
    fn losses_that_keep_coming_between_successes_are_a_partial_loss_and_restarts_are_not() {
        let is_partial = |script: &str| {
            let mut reach = Reach::default();
            for letter in script.chars() {
                let error = if letter == '-' { UNREACHED } else { "the apiserver is away" };
                reach.record(
                    &Address::nowhere(),
                    if letter == '+' { Ok(()) } else { Err(error.into()) },
                );
            }
            reach.partial_loss().is_some()
        };
        assert!(["+-+-+-", "-++-++-++++++++++++++"].map(is_partial) == [true; 2]);
        let cured = format!("+-+-+-{}", "+".repeat(RECENT));
        assert!(["++----++--+", "-------", "+?+?+?+?", &cured].map(is_partial) == [false; 4]);
    }

    #[test]
    fn only_a_request_that_passed_the_canary_blames_the_path_to_the_guard() {
        let denial = format!("admission webhook \"canary\" denied the request: {CANARY_REACHED}");
        assert_eq!(answered(403, &denial), Ok(()));
        assert_eq!(interpret(None), Err(UNREACHED.into()));
        assert_eq!(answered(500, "failed calling webhook \"dead\""), Err(UNREACHED.into()));
        for code in [400, 401, 403, 429, 500] {
            assert_eq!(answered(code, "admission webhook \"a\" denied it"), Err(UNREACHED.into()));
        }
        for code in [401, 403, 404, 409, 429, 500, 502, 503, 504] {
            let why = answered(code, "it cannot be done").unwrap_err();
            assert!(
                why.starts_with("the guard's test call to itself cannot be sent")
                    && why.contains("be done"),
                "{why}"
            );
        }
    }
}

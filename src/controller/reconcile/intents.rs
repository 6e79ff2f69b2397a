//! What the guard wants of each configuration, from its mode and the evidence on it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::engagement::{Move, Standby};
use super::evidence::Evidence;
use super::selection::{Choice, Choices};
use super::{Inputs, Records};
use crate::controller::ControllerConfig;
use crate::model::annotations::{self, Maker, Mode, Record, Scope};
use crate::model::conditions;
use crate::model::conditions::CONDITION;
use crate::model::installation::Installation;
use crate::model::standby::{Fallback, FallbackReason};
use crate::model::{Configurations, Key};
use crate::plan::{Intent, State, Status, TwinSpec};

pub struct Case<'a> {
    pub key: &'a Key,
    pub choice: Choice,
    pub spec: TwinSpec,
    /// Its config is the newest.
    pub is_in_force: bool,
    pub record: Option<&'a Record>,
    /// `None` where it does not exist.
    pub evidence: Option<&'a Evidence>,
    pub fallbacks: &'a [Fallback],
}

pub fn own_records(
    config: &ControllerConfig,
    cluster: &Configurations,
    choices: &Choices,
) -> Records {
    let is_own = |key: &Key, record: &Record| match record.made_by {
        Maker::Guard => record.guard.as_ref() == Some(&config.cluster.name),
        Maker::Rescue | Maker::Render => {
            choices.get(key).is_some_and(|it| it.mode != Mode::Observe && !it.is_undecided)
        }
    };
    let own =
        |key| annotations::record(cluster, &key).filter(|it| is_own(&key, it)).map(|it| (key, it));
    annotations::twinned(cluster).filter_map(own).collect()
}

/// `stamp` is `None` where a newer config is in force, or none yet.
pub fn specs(
    config: &ControllerConfig,
    scopes: BTreeMap<Key, Scope>,
    stamp: Option<i64>,
) -> BTreeMap<Key, TwinSpec> {
    let spec = |(key, scope): (Key, Scope)| {
        let settings = config.cluster.settings(&key.name, scope);
        let guard = Some(config.cluster.name.clone());
        let stamp = stamp.unwrap_or(0);
        (key, TwinSpec { made_by: Maker::Guard, guard, stamp, settings, standby: None })
    };
    scopes.into_iter().map(spec).collect()
}

/// For a twin whose original the config does not protect.
pub fn unlisted(record: &Record, stamp: Option<i64>) -> Intent {
    stamp.filter(|stamp| *stamp >= record.stamp).map_or(Intent::Keep, Intent::Withdraw)
}

/// Originals with a condition of this guard's and no twin that can be read, as a restore leaves them.
pub fn strays(inputs: &Inputs<'_>) -> impl Iterator<Item = Key> {
    let cluster = &inputs.configurations;
    annotations::originals(cluster)
        .filter(|live| Installation::is_asked_about(live, CONDITION, &inputs.config.cluster.name))
        .filter(|live| annotations::record(cluster, &live.key).is_none())
        .map(|live| live.key.clone())
}

/// With it comes why nothing new may be done, where that is so.
pub fn of(
    inputs: &Inputs<'_>,
    case: Case<'_>,
    standby: &mut Option<Standby>,
) -> (Intent, Option<Status>) {
    let Case { key, choice, mut spec, record, fallbacks, .. } = case;
    let (Some(evidence), Some(live)) = (case.evidence, inputs.configurations.get(key)) else {
        return (Intent::Protect(Arc::new(spec)), None);
    };
    let has = |reason| fallbacks.iter().any(|it| it.reason == reason);
    // What an owner ships is there for good, and needs its twin.
    let is_owners = !has(FallbackReason::Contested)
        && (conditions::is_shipped_whole(live)
            || record.is_some_and(|it| it.made_by == Maker::Render));
    let is_permanent = is_owners || choice.mode != Mode::Standby && fallbacks.is_empty();
    if !fallbacks.is_empty() {
        spec.settings.mode = Mode::Split;
    }
    let unknown = evidence.unknown.as_ref().map(|why| State::Pending.because(why));
    if choice.is_undecided || !case.is_in_force {
        let why = if choice.is_undecided {
            "the cluster's namespaces are being listed"
        } else {
            "another config is in force"
        };
        return (
            Intent::Cover(Arc::new(spec)),
            record.is_none().then(|| State::Pending.because(why)),
        );
    }
    if is_permanent {
        *standby = None;
        // On standby they go with the twin.
        if evidence.is_well() && evidence.success.is_some() {
            spec.settings.scope.rescued.clear();
        }
        return (Intent::Protect(Arc::new(spec)), unknown.filter(|_| !is_owners));
    }
    // A twin whose guard is not reached fails open.
    let does_harm = has(FallbackReason::CannotCall)
        || has(FallbackReason::ConditionCopied)
        || inputs.published.reach.is_lost();
    let calm = inputs.config.cluster.disengage_after.0;
    match standby.get_or_insert_default().decide(record, evidence, does_harm, calm, inputs.now) {
        Move::Engage(engagement) => {
            (Intent::Protect(Arc::new(TwinSpec { standby: Some(engagement), ..spec })), None)
        }
        Move::StandBy => (Intent::StandBy(Arc::new(spec)), unknown.filter(|_| !does_harm)),
        Move::Wait => (Intent::Keep, None),
    }
}

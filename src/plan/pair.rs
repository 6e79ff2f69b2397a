//! What one original and its twin should look like next.

use super::State::{Missing, Observed, Partial, Pending, Protected, Refused, Released};
use super::shape::{Conditions, LivePair, Shape};
use super::{Desired, Intent, Skip, Status, TwinSpec, precedence, twin};
use crate::admission::Phase;
use crate::model::annotations::{self, RELEASED, SKIP, TWIN_STATE, Unreadable};
use crate::model::conditions::{has_condition, is_guards};
use crate::model::inline;
use crate::model::ownership::Ownership;
use crate::model::stage::Stage;
use crate::model::twin_state::{Maker, Mode, TwinState};
use crate::model::{Configuration, Configurations, Key};
use crate::shell::shell_word;

pub struct DesiredPair {
    pub key: Key,
    /// None where there should be no twin.
    pub twin: Option<Configuration>,
    pub original: Option<Configuration>,
    /// Nothing may be written, whatever `twin` and `original` say.
    pub is_frozen: bool,
    /// What holds once the cluster looks like this.
    pub status: Status,
    pub warnings: Vec<String>,
    pub waits: Vec<String>,
}

const UNLISTED: &str = "the newest config does not protect it";
const NO_ENTRIES: &str = "it has no entries, so there is nothing to protect yet";

impl DesiredPair {
    pub fn new(cluster: &Configurations, intent: &Intent, key: Key, desired: &Desired) -> Self {
        let twin = cluster.get(&annotations::twin_key(&key)).map(|twin| &**twin);
        let stored = twin.map(TwinState::read);
        let Some(live) = cluster.get(&key) else {
            // Git may apply a rendered twin before its original.
            let is_orphan = match &stored {
                Some(Ok(twin_state)) if twin_state.made_by != Maker::Render => true,
                Some(Ok(_) | Err(Unreadable::Damaged)) => matches!(intent, Intent::Release(_)),
                _ => false,
            };
            return Self {
                is_frozen: !is_orphan,
                ..Self::frozen(key, Missing.because("it does not exist"))
            };
        };
        let twin_name = shell_word(&annotations::twin_key(&key).name);
        let usable = match (stored, &live.undecodable) {
            _ if annotations::is_ours(live) => {
                Err("it is one of the guard's own configurations; name the original".into())
            }
            (_, Some(why)) => Err(format!(
                "it cannot be decoded, so it and any fail-open copy stay as they are, and critical requests may skip it; correct it, or upgrade webhook-guard: {why}"
            )),
            (None, _) => Ok((None, None)),
            (Some(Ok(twin_state)), _) => Ok((twin, Some(twin_state))),
            // It is replaced or deleted like any twin; only its state is lost.
            (Some(Err(Unreadable::Damaged)), _) => Ok((twin, None)),
            (Some(Err(Unreadable::Foreign)), _) if matches!(intent, Intent::Release(_)) => {
                Ok((None, None))
            }
            (Some(Err(Unreadable::Foreign)), _) => Err(format!(
                "the name for its fail-open copy, {twin_name}, is taken by someone else's configuration; rename or delete that one"
            )),
            (Some(Err(Unreadable::Newer)), _) => Err(format!(
                "its fail-open copy, {twin_name}, was written by a newer webhook-guard; use that release"
            )),
        };
        match usable {
            Ok((twin, stored)) => {
                let restored = inline::restore(live, stored.as_ref());
                let ownership = Ownership::of(cluster, live, stored.as_ref());
                let mut pair =
                    LivePair { live, twin, stored, restored, ownership, desired }.toward(intent);
                if live.entries.is_empty() && pair.status.state == Protected {
                    pair.status = Observed.because(NO_ENTRIES);
                }
                pair
            }
            Err(why) => Self::frozen(key, Refused.because(why)),
        }
    }

    fn frozen(key: Key, status: Status) -> Self {
        Self {
            key,
            twin: None,
            original: None,
            is_frozen: true,
            status,
            warnings: Vec::new(),
            waits: Vec::new(),
        }
    }
}

impl LivePair<'_> {
    fn toward(&self, intent: &Intent) -> DesiredPair {
        let key = self.live.key.clone();
        let fitted = match intent {
            Intent::Protect(spec) => Some(self.fitted(spec)),
            Intent::Finish(spec) if self.stored.is_none() => Some(self.fitted(spec)),
            _ => None,
        };
        let (spec, not_inline) = fitted.as_ref().map(|(spec, why)| (spec, *why)).unzip();
        let is_rescue = intent.spec().is_some_and(|spec| spec.made_by != Maker::Guard);
        let is_skipped =
            self.live.annotations.contains_key(SKIP) || self.desired.skipped.contains(&key);
        match intent {
            Intent::Unmark => {
                return self.only_original(
                    unmarked(self.live.clone()),
                    Pending.because("its release was taken back"),
                );
            }
            Intent::Release(skip) => return self.release(*skip, None, "it was released"),
            _ if self.is_withdrawn(spec) => return self.release(Skip::Leave, None, UNLISTED),
            Intent::Withdraw(stamp) => return self.announce_withdrawal(*stamp),
            _ if is_skipped && !is_rescue => {
                let why = format!(
                    "`release` or the annotation {SKIP} keeps guards away; take that back with `webhook-guard release {} --undo`",
                    shell_word(&key.name)
                );
                return self.release(Skip::Leave, intent.spec(), &why);
            }
            Intent::Cover(spec) if let Some(fallback) = self.fallback(spec) => {
                let status = Pending.because("its fail-open copy was missing");
                return self.shaped(Some(fallback), Conditions::Leave, status);
            }
            Intent::Protect(_) | Intent::Finish(_) | Intent::Keep | Intent::Cover(_) => {}
        }
        let twin_state = match self.twin_state(spec) {
            Err(why) => return DesiredPair::frozen(key, Refused.because(why)),
            Ok(None) => {
                return DesiredPair::frozen(key, Pending.because("no fail-open copy exists yet"));
            }
            Ok(Some(twin_state)) => twin_state,
        };
        if twin_state.is_stepping_back() {
            return self.step_back(twin_state, spec);
        }
        if let Some(why) = spec.and_then(|_| twin::name_obstacle(&key.name)) {
            return DesiredPair::frozen(key, Refused.because(why));
        }
        if let Some(why) = self.live.entries.iter().find_map(twin::obstacle) {
            // Half of a mutating configuration in the twin would run out of order.
            let keeps_the_rest = self.twin.is_some() && key.phase == Phase::Validating;
            let conditions = if keeps_the_rest { Conditions::Add } else { Conditions::Remove };
            return self.shaped(Some(twin_state), conditions, Refused.because(why));
        }
        let status = self.status(&twin_state, not_inline.flatten());
        let pair = self.shaped(Some(twin_state), Conditions::Add, status);
        DesiredPair { original: pair.original.map(unmarked), ..pair }
    }

    /// What holds once the twin has this state, and the original its conditions.
    fn status(&self, twin_state: &TwinState, not_inline: Option<&str>) -> Status {
        let name = shell_word(&self.live.key.name);
        let is_inline = twin_state.settings.mode == Mode::Inline;
        let why: String = match twin_state.position.stage {
            Stage::Resting => "standby, with a lifeline: what a cold start needs gets past it if it fails".into(),
            Stage::Overriding => {
                "standby: critical requests go through the guard, since an override may apply".into()
            }
            Stage::Engaged => {
                let why = twin_state.position.fault().map(|mark| mark.why.as_str());
                format!(
                    "standby, engaged: critical requests bypass it while it fails ({})",
                    why.unwrap_or("no fault shows now, and this ends if none does for a while")
                )
            }
            Stage::Rescued => "standby, engaged: critical requests bypass it while it fails (someone ran `rescue`)".into(),
            Stage::Skipped => {
                return Partial.because(format!(
                    "critical requests skip the webhook even when it answers; end that with `webhook-guard rescue {name} --undo`"
                ));
            }
            Stage::Split if twin_state.settings.address.is_none() => {
                "critical requests skip the webhook: no guard serves its fail-open copy".into()
            }
            Stage::Split if let Some(why) = not_inline => {
                format!("split, and not inline, since {why}")
            }
            Stage::Split if is_inline && self.is_inline_abandoned(Some(twin_state)) => {
                "split, since someone else changed the clientConfig that inline had written".into()
            }
            Stage::Split if is_inline => "inline: every request goes through the guard".into(),
            Stage::Split => "split: critical requests go through the guard".into(),
        };
        Protected.because(why)
    }

    /// Adapts the spec to this original. If `inline` is not possible, it also returns the reason.
    fn fitted(&self, spec: &TwinSpec) -> (TwinSpec, Option<&'static str>) {
        let mut spec = spec.clone();
        let (Mode::Inline, Stage::Split, Some(address)) =
            (spec.settings.mode, spec.position.stage, &spec.settings.address)
        else {
            return (spec, None);
        };
        // While the rules change, the state holds the old ones too.
        let twin_state = 2 * serde_json::to_string(&spec.settings).map_or(0, |json| json.len());
        let obstacle = inline::obstacle(&self.restored.original, address, twin_state);
        let is_abandoned = self.is_inline_abandoned(self.stored.as_ref());
        match obstacle {
            Some(_) => spec.settings.mode = Mode::Split,
            // After an uninstall the original still calls the guard, so critical requests must stay away.
            None if !is_abandoned => spec.settings.scope.installation = None,
            None => {}
        }
        (spec, obstacle)
    }

    fn shaped(
        &self,
        twin_state: Option<TwinState>,
        conditions: Conditions,
        status: Status,
    ) -> DesiredPair {
        let Shape { twin, original } = self.shape(twin_state, conditions);
        DesiredPair { twin, ..self.only_original(original, status) }
    }

    fn only_original(&self, original: Configuration, status: Status) -> DesiredPair {
        let frozen = DesiredPair::frozen(original.key.clone(), status);
        DesiredPair {
            twin: self.twin.cloned(),
            original: Some(original),
            is_frozen: false,
            ..frozen
        }
    }

    fn is_withdrawn(&self, spec: Option<&TwinSpec>) -> bool {
        let outranks = |stored: &TwinState| {
            spec.is_some_and(|spec| spec.made_by != Maker::Guard || spec.stamp > stored.stamp)
        };
        self.stored.as_ref().is_some_and(|stored| stored.withdrawn && !outranks(stored))
    }

    /// Marks the twin before the condition goes. Otherwise a replica with an older config would take
    /// the removal for a revert, and put the condition back after the twin is deleted.
    fn announce_withdrawal(&self, stamp: i64) -> DesiredPair {
        self.annotate_twin(Released.because(UNLISTED), |stored| TwinState {
            withdrawn: true,
            stamp,
            ..stored
        })
    }

    fn annotate_twin(
        &self,
        status: Status,
        change: impl FnOnce(TwinState) -> TwinState,
    ) -> DesiredPair {
        let mut pair = DesiredPair::frozen(self.live.key.clone(), status);
        if let (Some(mut twin), Some(stored)) = (self.twin.cloned(), self.stored.clone()) {
            annotations::write(&mut twin, TWIN_STATE, &change(stored));
            pair.twin = Some(twin);
            pair.is_frozen = false;
        }
        pair
    }

    /// The state for a new twin where a condition has lost its own, and this replica is on hold.
    fn fallback(&self, spec: &TwinSpec) -> Option<TwinState> {
        let has_condition = self.live.entries.iter().any(has_condition);
        // Stamp 0 lets any other spec replace it.
        let mut spec = TwinSpec { stamp: 0, ..spec.clone() };
        if spec.settings.mode == Mode::Inline {
            spec.settings.mode = Mode::Split;
        }
        (self.stored.is_none() && has_condition).then(|| self.first_twin_state(&spec))
    }

    /// Takes away the guard's own conditions, and the twin unless the owner ships one.
    fn step_back(&self, twin_state: TwinState, spec: Option<&TwinSpec>) -> DesiredPair {
        // Report an obstacle now, so that nobody first learns of it in an outage.
        let obstacle = self.live.entries.iter().find_map(twin::obstacle);
        let status = match obstacle.or(twin::name_obstacle(&self.live.key.name)) {
            Some(why) => Refused.because(why),
            None => Protected.because("standby: nothing changes while the webhook works"),
        };
        match &self.stored {
            None => {
                self.shaped(spec.and_then(|spec| self.fallback(spec)), Conditions::Remove, status)
            }
            // Update the twin first, so that no replica mistakes the removal for the owner's doing.
            Some(stored) if !stored.is_stepping_back() => {
                self.annotate_twin(status, |_| twin_state)
            }
            Some(_) => self.shaped(Some(twin_state), Conditions::Remove, status),
        }
    }

    /// Removes the guard's conditions. If the owner ships one and its twin is missing, `spec` is
    /// used to make a new twin.
    fn release(&self, skip: Skip, spec: Option<&TwinSpec>, why: &str) -> DesiredPair {
        let twin_state = self.stored.clone().or_else(|| self.fallback(spec?));
        let mut pair = self.shaped(twin_state, Conditions::Remove, Released.because(why));
        let left = pair
            .original
            .iter()
            .flat_map(|original| &original.entries)
            .flat_map(|entry| &entry.match_conditions);
        if let Some(name) = left.map(|condition| &condition.name).find(|name| is_guards(name)) {
            pair.warnings.push(format!("its owner ships the guard's match condition, so that and the fail-open copy stay, and critical requests can skip the webhook whenever no guard is running; remove the match condition {name} from the owner's source (or with `kubectl edit`), then release it again"));
        }
        pair.original = pair.original.map(|mut original| match skip {
            Skip::Set => {
                original.annotations.entry(SKIP.into()).or_insert("true".into());
                original
                    .annotations
                    .insert(RELEASED.into(), format!("to take this back, remove {SKIP}"));
                original
            }
            Skip::Clear => unmarked(original),
            Skip::Leave => original,
        });
        pair
    }

    /// The state that the twin should have. The error says why this spec may not change the twin.
    fn twin_state(&self, spec: Option<&TwinSpec>) -> Result<Option<TwinState>, String> {
        match (spec, &self.stored) {
            (Some(spec), Some(stored)) => precedence::merged(spec, stored, self.live).map(Some),
            (Some(spec), None) => Ok(Some(self.first_twin_state(spec))),
            (None, stored) => Ok(stored.clone()),
        }
    }

    fn first_twin_state(&self, spec: &TwinSpec) -> TwinState {
        let fresh_token = || annotations::token(&self.desired.seed, &self.live.key);
        spec.twin_state(
            self.restored.was.as_ref().map_or_else(fresh_token, |was| was.token.clone()),
        )
    }
}

fn unmarked(mut original: Configuration) -> Configuration {
    original.annotations.retain(|name, _| name != SKIP && name != RELEASED);
    original
}

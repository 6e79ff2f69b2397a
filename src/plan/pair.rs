//! What one original and its twin should look like next.

use super::State::{Missing, Observed, Pending, Protected, Refused, Released};
use super::shape::{Conditions, LivePair, Shape};
use super::{Desired, Intent, Skip, Status, TwinSpec, twin};
use crate::admission::Phase;
use crate::model::annotations::{
    self, Maker, Mode, RECORD, RELEASED, Record, SKIP, Settings, Unreadable,
};
use crate::model::conditions::{RENDERED, has_condition, is_guards};
use crate::model::inline;
use crate::model::installation::Installation;
use crate::model::standby::Engagement;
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
}

const UNLISTED: &str = "the newest config does not protect it";
const NO_ENTRIES: &str = "it has no entries, so there is nothing to protect yet";

impl DesiredPair {
    pub fn new(cluster: &Configurations, intent: &Intent, key: Key, desired: &Desired) -> Self {
        let twin = cluster.get(&annotations::twin_key(&key)).map(|twin| &**twin);
        let stored = twin.map(|twin| annotations::read::<Record>(twin, RECORD));
        let Some(live) = cluster.get(&key) else {
            // Git may apply a rendered twin before its original.
            let is_orphan = match &stored {
                Some(Ok(record)) if record.made_by != Maker::Render => true,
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
                Err("it is one of the guard's own twins or canaries; name the original".into())
            }
            (_, Some(why)) => Err(format!(
                "it cannot be decoded, so it and any twin stay as they are, and critical requests may skip it; correct it, or upgrade webhook-guard: {why}"
            )),
            (None, _) => Ok((None, None)),
            (Some(Ok(record)), _) => Ok((twin, Some(record))),
            // It is replaced or deleted like any twin; only its record is lost.
            (Some(Err(Unreadable::Damaged)), _) => Ok((twin, None)),
            (Some(Err(Unreadable::Foreign)), _) if matches!(intent, Intent::Release(_)) => {
                Ok((None, None))
            }
            (Some(Err(Unreadable::Foreign)), _) => Err(format!(
                "its twin's name, {twin_name}, is taken by someone else's configuration; rename or delete that one"
            )),
            (Some(Err(Unreadable::Newer)), _) => Err(format!(
                "its twin, {twin_name}, was written by a newer webhook-guard; use that release"
            )),
        };
        match usable {
            Ok((twin, stored)) => {
                let restored = inline::restore(live, stored.as_ref());
                let mut pair = LivePair { live, twin, stored, restored, desired }.toward(intent);
                if live.entries.is_empty() && pair.status.state == Protected {
                    pair.status = Observed.because(NO_ENTRIES);
                }
                pair
            }
            Err(why) => Self::frozen(key, Refused.because(why)),
        }
    }

    fn frozen(key: Key, status: Status) -> Self {
        Self { key, twin: None, original: None, is_frozen: true, status, warnings: Vec::new() }
    }
}

impl LivePair<'_> {
    fn toward(&self, intent: &Intent) -> DesiredPair {
        let key = self.live.key.clone();
        let fitted =
            if let Intent::Protect(spec) = intent { Some(self.fitted(spec)) } else { None };
        let (spec, not_inline) = fitted.as_ref().map(|(spec, why)| (spec, *why)).unzip();
        let is_rescue = spec.is_some_and(|spec| spec.made_by != Maker::Guard);
        let is_skipped =
            self.live.annotations.contains_key(SKIP) || self.desired.skipped.contains(&key);
        if let Some(signed) = self.signed_after_restore() {
            return self.only_original(signed, Pending.because("it was restored from a backup"));
        }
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
            Intent::StandBy(spec) => return self.stand_by(Some(spec)),
            Intent::Keep | Intent::Cover(_) if self.is_stepping_back() => {
                return self.stand_by(None);
            }
            Intent::Cover(spec) if let Some(fallback) = self.fallback(spec) => {
                let status = Pending.because("its twin was missing");
                return self.shaped(Some(fallback), Conditions::Leave, status);
            }
            Intent::Protect(_) | Intent::Keep | Intent::Cover(_) => {}
        }
        let mut record =
            match (self.record(spec), spec.and_then(|_| twin::name_obstacle(&key.name))) {
                (Err(why), _) | (_, Some(why)) => {
                    return DesiredPair::frozen(key, Refused.because(why));
                }
                (Ok(None), None) => {
                    return DesiredPair::frozen(key, Pending.because("no twin exists yet"));
                }
                (Ok(Some(record)), None) => record,
            };
        if let Some(spec) = spec.filter(|_| !is_rescue || self.is_stepping_back()) {
            record.standby = spec.standby.clone();
        }
        if let Some(why) = self.live.entries.iter().find_map(twin::obstacle) {
            // Half of a mutating configuration in the twin would run out of order.
            let keeps_the_rest = self.twin.is_some() && key.phase == Phase::Validating;
            let conditions = if keeps_the_rest { Conditions::Add } else { Conditions::Remove };
            return self.shaped(Some(record), conditions, Refused.because(why));
        }
        let is_abandoned = self.is_inline_abandoned(Some(&record));
        let why = match (record.settings.address.is_some(), record.settings.mode, is_abandoned) {
            (false, ..) => "critical requests skip the webhook: no guard serves the twin",
            (true, Mode::Inline, false) => "inline: every request goes through the guard",
            (true, Mode::Inline, true) => {
                "split, since someone else changed the clientConfig that inline had written"
            }
            (true, ..) => "split: critical requests go through the guard",
        };
        let why = match &record.standby {
            Some(Engagement::Engaged { why, .. }) => format!("standby, engaged: {why}"),
            _ if let Some(why) = not_inline.flatten() => {
                format!("split, and not inline, since {why}")
            }
            _ => why.to_owned(),
        };
        let pair = self.shaped(Some(record), Conditions::Add, Protected.because(why));
        DesiredPair { original: pair.original.map(unmarked), ..pair }
    }

    /// The spec as this original can have it, with the reason where that rules out `inline`.
    fn fitted(&self, spec: &TwinSpec) -> (TwinSpec, Option<&'static str>) {
        let mut spec = spec.clone();
        let (Mode::Inline, Some(address)) = (spec.settings.mode, &spec.settings.address) else {
            return (spec, None);
        };
        // While the rules change, the record holds the old ones too.
        let record = 2 * serde_json::to_string(&spec.settings).map_or(0, |it| it.len());
        let obstacle = inline::obstacle(&self.restored.original, address, record);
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
        record: Option<Record>,
        conditions: Conditions,
        status: Status,
    ) -> DesiredPair {
        let Shape { twin, original } = self.shape(record, conditions);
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
        let outranks = |stored: &Record| {
            spec.is_some_and(|spec| spec.made_by != Maker::Guard || spec.stamp > stored.stamp)
        };
        self.stored.as_ref().is_some_and(|stored| stored.withdrawn && !outranks(stored))
    }

    /// Marks the twin before the condition goes. Otherwise a replica with an older config would take
    /// the removal for a revert, and put the condition back after the twin is deleted.
    fn announce_withdrawal(&self, stamp: i64) -> DesiredPair {
        self.annotate_twin(Released.because(UNLISTED), |it| Record { withdrawn: true, stamp, ..it })
    }

    fn annotate_twin(&self, status: Status, change: impl FnOnce(Record) -> Record) -> DesiredPair {
        let mut pair = DesiredPair::frozen(self.live.key.clone(), status);
        if let (Some(mut twin), Some(stored)) = (self.twin.cloned(), self.stored.clone()) {
            annotations::write(&mut twin, RECORD, &change(stored));
            (pair.twin, pair.is_frozen) = (Some(twin), false);
        }
        pair
    }

    /// The record for a new twin where a condition has lost its own, and this replica is on hold.
    fn fallback(&self, spec: &TwinSpec) -> Option<Record> {
        let has_condition = self.live.entries.iter().any(has_condition);
        // Stamp 0 lets any other spec replace it. `split` leaves the original's clientConfig alone.
        let settings = Settings { mode: Mode::Split, ..spec.settings.clone() };
        (self.stored.is_none() && has_condition)
            .then(|| self.first_record(&TwinSpec { stamp: 0, settings, ..spec.clone() }))
    }

    fn is_stepping_back(&self) -> bool {
        self.stored.as_ref().is_some_and(|it| it.standby == Some(Engagement::SteppingBack))
    }

    fn stand_by(&self, spec: Option<&TwinSpec>) -> DesiredPair {
        let key = &self.live.key;
        let record = match (spec, self.record(spec)) {
            (_, Err(why)) => return DesiredPair::frozen(key.clone(), Refused.because(why)),
            (Some(spec), _) if self.stored.is_none() => self.fallback(spec),
            (_, Ok(record)) => record,
        };
        // Said now, and not first in an outage.
        let obstacle = self.live.entries.iter().find_map(twin::obstacle);
        let status = match obstacle.or(twin::name_obstacle(&key.name)) {
            Some(why) => Refused.because(why),
            None => Protected.because("standby: nothing changes while the webhook works"),
        };
        let marked = |record| Record { standby: Some(Engagement::SteppingBack), ..record };
        let is_markable = self.stored.as_ref().is_some_and(|it| it.made_by != Maker::Render);
        if is_markable && !self.is_stepping_back() {
            self.annotate_twin(status, marked)
        } else {
            self.shaped(record.map(marked), Conditions::Remove, status)
        }
    }

    /// With a `spec`, a condition that the owner ships gets back a twin that it has lost.
    fn release(&self, skip: Skip, spec: Option<&TwinSpec>, why: &str) -> DesiredPair {
        let record = self.stored.clone().or_else(|| self.fallback(spec?));
        let mut pair = self.shaped(record, Conditions::Remove, Released.because(why));
        let left =
            pair.original.iter().flat_map(|it| &it.entries).flat_map(|it| &it.match_conditions);
        if let Some(name) = left.map(|it| &it.name).find(|name| is_guards(name)) {
            pair.warnings.push(format!("its owner ships the condition, so it and the twin stay, and critical requests can skip the webhook whenever no guard is running; remove the match condition {name} from the owner's source (or with `kubectl edit`), then release it again"));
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

    /// The record that the twin should have: the stored one, or one from `spec` where that takes
    /// precedence. The error says why this spec may not change the twin.
    fn record(&self, spec: Option<&TwinSpec>) -> Result<Option<Record>, String> {
        let (Some(spec), stored) = (spec, self.stored.clone()) else {
            return Ok(self.stored.clone());
        };
        let Some(stored) = stored else { return Ok(Some(self.first_record(spec))) };
        let takes_over = match (spec.made_by, stored.made_by) {
            _ if stored.withdrawn => !self.is_withdrawn(Some(spec)),
            (Maker::Guard, Maker::Guard) if stored.guard != spec.guard => {
                return Err(format!(
                    "another guard, {}, holds its twin; remove it from that guard's list, or run `webhook-guard release`",
                    stored.guard.unwrap_or_default()
                ));
            }
            (Maker::Guard, Maker::Guard) | (Maker::Rescue, Maker::Rescue) => {
                spec.stamp >= stored.stamp && spec.settings != stored.settings
            }
            (Maker::Guard, Maker::Rescue) => true,
            // Git owns a rendered twin's rules; the guard only fills in where it is.
            (Maker::Guard, Maker::Render) => {
                let mut next = stored;
                next.settings.address = spec.settings.address.clone();
                let mut rendered = self.live.entries.iter().filter_map(|it| it.condition(RENDERED));
                if rendered.any(|it| Installation::named_in(it).is_some()) {
                    next.settings.scope.installation = spec.settings.scope.installation.clone();
                }
                return Ok(Some(next));
            }
            // A guard keeps its twin, and takes on the namespaces that were named to `rescue`.
            (Maker::Rescue, Maker::Guard) => {
                let mut next = stored.clone();
                next.settings.scope.rescued.extend(spec.settings.scope.rescued.clone());
                let is_wider = next.settings != stored.settings;
                next.retiring.extend(is_wider.then_some(stored.settings.scope));
                return Ok(Some(next));
            }
            _ => false,
        };
        if !takes_over {
            return Ok(Some(stored));
        }
        let Record { token, mut retiring, inlined, inline_abandoned, .. } = stored;
        retiring.push(stored.settings.scope);
        retiring.retain(|scope| *scope != spec.settings.scope);
        Ok(Some(Record { retiring, inlined, inline_abandoned, ..spec.record(token) }))
    }

    fn first_record(&self, spec: &TwinSpec) -> Record {
        let fresh_token = || annotations::token(&self.desired.seed, &self.live.key);
        spec.record(self.restored.was.as_ref().map_or_else(fresh_token, |was| was.token.clone()))
    }
}

fn unmarked(mut original: Configuration) -> Configuration {
    original.annotations.retain(|name, _| name != SKIP && name != RELEASED);
    original
}

//! What is known of one configuration at one moment. [`super::step`] goes by nothing else.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::model::twin_state::Mode;

#[derive(Clone, Debug)]
pub struct Facts {
    pub actor: Actor,
    /// As the config or discovery has it.
    pub mode: Mode,
    /// The owner ships the condition, so it is there whatever the guard does.
    pub is_shipped: bool,
    /// The owner keeps removing the condition.
    pub is_contested: bool,
    /// An admission policy copies the condition.
    pub is_copied: bool,
    /// Whether the apiserver reaches the guard.
    pub reach: Reach,
    /// By the original's entry.
    pub entries: BTreeMap<String, EntryFacts>,
    /// `cluster.disengageAfter`.
    pub calm: Duration,
}

/// Who takes the step.
#[derive(Clone, Debug, PartialEq)]
pub enum Actor {
    /// A running replica, with an ID of its own.
    Replica(String),
    /// One that is about to exit.
    StoppingReplica,
    Rescue {
        despite_denials: bool,
    },
    UndoRescue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// No canary has come back or been lost yet.
    Untried,
    Reached,
    /// It was reached, and now some apiserver does not reach it.
    Lost,
    NeverReached,
}

#[derive(Clone, Debug, PartialEq)]
pub struct EntryFacts {
    pub health: Health,
    pub access: Access,
    pub has_override: bool,
}

/// How the apiserver's calls to an entry fare.
#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    /// Nothing is known yet. The text says why.
    Unknown(String),
    Working,
    /// There was a sign of a fault at that time, which a tenant may have caused.
    Suspected(String, Instant),
    /// There is proof that no tenant can cause.
    Failing(String),
}

/// How the guard's own calls to an entry fare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Untried,
    Connects,
    /// Its last call brought a verdict, at that time.
    GetsVerdicts(Instant),
    /// It connects, but its last call for a critical request failed.
    GetsErrors,
    Fails,
    /// The apiserver can call it, and some replica cannot.
    OnlyApiserver,
}

impl Facts {
    /// A running guard that is reached, with nothing in its way.
    pub fn new(mode: Mode, entries: BTreeMap<String, EntryFacts>) -> Self {
        Self {
            actor: Actor::Replica(String::new()),
            mode,
            is_shipped: false,
            is_contested: false,
            is_copied: false,
            reach: Reach::Reached,
            entries,
            calm: Duration::ZERO,
        }
    }

    /// Whether it is split at all times. This is the one place where a mode falls back to standby.
    pub fn is_permanent(&self) -> bool {
        let would_skip = self.entries.values().any(|entry| entry.access == Access::OnlyApiserver);
        let is_wanted = matches!(self.mode, Mode::Split | Mode::Inline);
        self.is_shipped || is_wanted && !(self.is_contested || self.is_copied || would_skip)
    }

    /// Why nothing can be said of some entry yet.
    pub fn unknown(&self) -> Option<&str> {
        self.entries.values().find_map(|entry| match &entry.health {
            Health::Unknown(why) => Some(why.as_str()),
            _ => None,
        })
    }
}

impl Health {
    pub fn is_faulty(&self) -> bool {
        matches!(self, Self::Suspected(..) | Self::Failing(_))
    }
}

//! What doctor found, and what it could not check. All text in here is printable.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Context;
use crate::model::coverage::names;
use crate::model::{Gap, Object, Unchecked};
use crate::text::printable;

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// The worst first.
    pub findings: Vec<Finding>,
    /// Those that `--ignore` accepts.
    pub ignored: Vec<Finding>,
    pub unchecked: Vec<Unchecked>,
    /// Nothing is unchecked.
    pub complete: bool,
    pub checked: Counts,
    pub checked_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Counts {
    pub webhooks: usize,
    pub api_services: usize,
    pub conversions: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    pub code: Code,
    pub severity: Severity,
    #[serde(flatten)]
    pub object: Object,
    /// Other objects that the same cause affects.
    pub also: Vec<Object>,
    pub summary: String,
    pub evidence: Vec<String>,
    pub consequences: Vec<String>,
    /// What doctor could not decide, and what might make the finding irrelevant.
    pub undecided: Vec<String>,
    /// Prose, with each command on an indented line.
    pub cure: String,
    /// The finding on the same configuration that explains this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caused_by: Option<Code>,
    /// The configurations that are failing requests, for `rescue --broken`.
    #[serde(skip)]
    pub broken: BTreeSet<String>,
}

/// From the worst to the mildest.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    strum::AsRefStr,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Code {
    WorkloadBlocked,
    CertificateUntrusted,
    BundleInvalid,
    ServiceMissing,
    PortMismatch,
    NoEndpoints,
    Unreachable,
    ApiserverCannotCall,
    WebhookUnregistered,
    PolicyBlocks,
    DeniesEvictions,
    WebhookCycle,
    TimeoutsAddUp,
    ApiserviceUnavailable,
    ConversionBroken,
    NamespaceStuck,
    ProtectionIncomplete,
    ConditionCopied,
    BlocksItself,
    BlocksCritical,
    BlocksMaintenance,
    AgentUncovered,
    SlowOnLeases,
    CertificateExpiring,
    TwinStale,
    WaitShortened,
    UnclaimedNamespace,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::AsRefStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    /// A risk.
    Warning,
    /// Broken now.
    Error,
}

/// A report without its evidence, which quotes denials and so may quote objects.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Digest {
    pub findings: Vec<Headline>,
    pub unchecked: Vec<String>,
    pub checked_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Headline {
    pub code: String,
    pub severity: Severity,
    pub kind: String,
    pub name: String,
    pub summary: String,
}

impl Report {
    pub fn digest(&self) -> Digest {
        let headline = |finding: &Finding| Headline {
            code: finding.code.as_ref().into(),
            severity: finding.severity,
            kind: finding.object.kind.into(),
            name: finding.object.name.clone(),
            summary: finding.summary.clone(),
        };
        Digest {
            findings: self.findings.iter().map(headline).collect(),
            unchecked: self.unchecked.iter().map(|gap| gap.what.clone()).collect(),
            checked_at: self.checked_at,
        }
    }

    /// The configurations that are failing requests.
    pub fn broken(&self) -> BTreeSet<String> {
        self.findings.iter().flat_map(|finding| finding.broken.clone()).collect()
    }

    /// Sets aside each finding whose objects are all accepted. A name may end in `*`.
    pub fn ignore(&mut self, accepted: &[(Code, String)]) {
        let is_accepted = |finding: &mut Finding| {
            finding.objects().all(|object| {
                accepted
                    .iter()
                    .any(|(code, name)| *code == finding.code && names(name, &object.name))
            })
        };
        self.ignored.extend(self.findings.extract_if(.., is_accepted));
    }

    /// The worst severity found. Anything unreadable counts as an error, since it may hide one.
    /// Anything that could not be dialled counts as a warning.
    pub fn worst(&self) -> Option<Severity> {
        let gaps = self.unchecked.iter().filter_map(|gap| match gap.reason {
            Gap::Unreadable => Some(Severity::Error),
            Gap::NotDialled => Some(Severity::Warning),
            Gap::NeedsCluster | Gap::NotSeen => None,
        });
        self.findings.iter().map(|finding| finding.severity).chain(gaps).max()
    }
}

impl Finding {
    /// It is about no object until [`Self::about`] says which.
    pub(super) fn new(code: Code, severity: Severity, summary: impl AsRef<str>) -> Self {
        Self {
            code,
            severity,
            object: Object { kind: "", name: String::new() },
            also: Vec::new(),
            summary: printable(summary.as_ref()).into_owned(),
            evidence: Vec::new(),
            consequences: Vec::new(),
            undecided: Vec::new(),
            cure: String::new(),
            caused_by: None,
            broken: BTreeSet::new(),
        }
    }

    /// The first object names the finding.
    pub(super) fn about(mut self, objects: impl IntoIterator<Item = Object>) -> Self {
        for object in objects {
            let object = Object { name: printable(&object.name).into_owned(), ..object };
            if self.object.kind.is_empty() {
                self.object = object;
            } else if !self.objects().any(|known| *known == object) {
                self.also.push(object);
            }
        }
        self
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        [&self.object].into_iter().chain(&self.also)
    }

    pub(super) fn evidence(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        add(&mut self.evidence, lines);
        self
    }

    pub(super) fn consequences(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        add(&mut self.consequences, lines);
        self
    }

    pub(super) fn undecided(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        add(&mut self.undecided, lines);
        self
    }

    /// Adds the step of rescuing these, which are failing now. `also` holds namespaces.
    pub(super) fn rescue(
        mut self,
        context: &Context<'_>,
        prose: &str,
        objects: impl IntoIterator<Item = Object>,
        also: &BTreeSet<String>,
    ) -> Self {
        self.broken.extend(objects.into_iter().map(|object| object.name));
        let command = context.commands.rescue(self.broken.iter().map(String::as_str), also);
        self.cure(prose, [command])
    }

    /// Adds a step. Line breaks in either part are escaped, so no outside text starts a command.
    pub(super) fn cure(
        mut self,
        prose: impl AsRef<str>,
        commands: impl IntoIterator<Item = String>,
    ) -> Self {
        if !self.cure.is_empty() {
            self.cure.push('\n');
        }
        self.cure.push_str(&printable(prose.as_ref()));
        for command in commands {
            self.cure.push_str(&format!("\n  {}", printable(&command)));
        }
        self
    }
}

fn add(list: &mut Vec<String>, lines: impl IntoIterator<Item = String>) {
    for line in lines {
        let line = printable(&line).into_owned();
        if !list.contains(&line) {
            list.push(line);
        }
    }
}

//! The first screen of `report`: what needs a person, a line for each incident, and the rest in numbers.

use itertools::Itertools;
use jiff::Timestamp;

use super::document::{Block, table, time};
use crate::admission::Operation;
use crate::analysis::{Commands, Severity};
use crate::audit::incidents::Incident;
use crate::audit::report::{GapKind, Report, UNSAVED};
use crate::audit::{Class, Entry};
use crate::cli::output::{BAD, WARNING};
use crate::operations::report::FlaggedObject;
use crate::telemetry::{Outcome, RecheckResult};
use crate::text::{counted, elapsed, excerpt, first_few, sentence};

pub struct Summary<'a> {
    pub report: &'a Report,
    pub flagged: &'a [FlaggedObject],
    pub incidents: &'a [Incident],
    /// The command that asks the webhooks again. `None` where that has just been done.
    pub recheck_command: Option<String>,
    pub shows_all: bool,
    pub commands: &'a Commands,
}

/// Beyond this many, only the latest incidents are listed.
const INCIDENTS: usize = 12;

impl Summary<'_> {
    pub fn blocks(&self) -> Vec<Block> {
        let Report { since, until, .. } = self.report;
        let mut blocks = vec![
            Block::Title(format!("Webhook incidents from {} to {}", time(*since), time(*until))),
            Block::Paragraph(self.headline()),
        ];
        let tasks = Vec::from_iter(
            self.flagged.iter().map(task).chain(self.recheck_task()).chain(self.rescue_tasks()),
        );
        for (heading, section) in [
            ("Needs a person", tasks),
            ("Incidents", self.incident_table()),
            ("Admitted without a webhook's consent", self.counts()),
            ("Limits of this report", limits(self.report)),
        ] {
            blocks.extend((!section.is_empty()).then(|| Block::Heading(heading.into())));
            blocks.extend(section);
        }
        blocks
    }

    pub fn headline(&self) -> String {
        let objects = match self.flagged.len() {
            0 => "No object is known to need a person".into(),
            1 => "1 object needs a person".into(),
            count => format!("{count} objects need a person"),
        };
        let unchecked = match self.unchecked() {
            0 => String::new(),
            count => format!(", and {count} could not be judged yet"),
        };
        format!("{objects}{unchecked}. {}.", counted(self.incidents.len(), "incident"))
    }

    pub fn worst(&self) -> Option<Severity> {
        if self.flagged.iter().any(|object| object.result == RecheckResult::Denied) {
            Some(Severity::Error)
        } else {
            let is_partial = self.report.gaps.iter().any(|gap| gap.has_failed_list);
            (is_partial || !self.flagged.is_empty() || self.unchecked() > 0)
                .then_some(Severity::Warning)
        }
    }

    /// Objects that got in, and on which no webhook has given its verdict since.
    fn unchecked(&self) -> usize {
        let is_open = |result| matches!(result, None | Some(RecheckResult::Unknown));
        let bypasses = self.report.listing.bypasses.iter();
        let bypasses = bypasses.filter(|entry| kind(entry) == Kind::Unknown);
        let bypasses = bypasses
            .map(|Entry { subject, .. }| (&subject.resource, &subject.namespace, &subject.name));
        let made = self.report.gaps.iter().flat_map(|gap| &gap.objects);
        let made =
            made.filter(|made| is_open(made.recheck.as_ref().and_then(|recheck| recheck.result)));
        bypasses
            .chain(made.map(|made| (&made.resource, &made.namespace, &made.name)))
            .unique()
            .count()
    }

    fn recheck_task(&self) -> Option<Block> {
        let count = Some(self.unchecked()).filter(|count| *count > 0)?;
        let objects = format!("No webhook has judged {} that got in.", counted(count, "object"));
        let next = match self.recheck_command {
            Some(_) => "Once the webhooks are back, this asks them:",
            None => "--all gives the reason for each.",
        };
        Some(Block::Item(WARNING, format!("{objects} {next}"), self.recheck_command.clone()))
    }

    fn rescue_tasks(&self) -> impl Iterator<Item = Block> {
        let open =
            self.report.gaps.iter().filter(|gap| gap.kind == GapKind::Rescue && gap.to.is_none());
        open.filter_map(|gap| {
            let webhook = gap.webhook.as_deref()?;
            let by = gap.asked.last().map(|asked| format!(" by {}", asked.by)).unwrap_or_default();
            let text = format!("The rescue of {webhook}{by} at {} is still in place. Once the webhook is mended, undo it:", minute(gap.from));
            Some(Block::Item(WARNING, text, Some(self.commands.undo_rescue(webhook))))
        })
    }

    fn incident_table(&self) -> Vec<Block> {
        let hidden =
            if self.shows_all { 0 } else { self.incidents.len().saturating_sub(INCIDENTS) };
        let row = |incident: &Incident| {
            let unseen = if incident.gaps.is_empty() { "" } else { "+" };
            vec![
                minute(incident.from),
                incident.to.map_or("ongoing".into(), |to| elapsed(incident.from, to)),
                webhooks(incident),
                cause(incident),
                format!("{}{unseen}", incident.admitted),
            ]
        };
        let rows = self.incidents[hidden..].iter().map(row).collect();
        let mut blocks = Vec::from_iter(table(
            &["START (UTC)", "LASTED", "WEBHOOKS", "CAUSE", "ADMITTED"],
            rows,
        ));
        if hidden > 0 {
            blocks.push(Block::Paragraph(format!("And {hidden} earlier ones, which --all lists.")));
        }
        if self.incidents.iter().any(|incident| !incident.gaps.is_empty()) {
            let legend =
                "A plus means that more may have got in, while the guard could not record it.";
            blocks.push(Block::Paragraph(legend.into()));
        }
        blocks
    }

    fn counts(&self) -> Vec<Block> {
        let Report { listing, .. } = self.report;
        let groups = listing.bypasses.iter().into_grouping_map_by(|entry| kind(entry));
        let sums = groups.fold(0u64, |sum, _, entry| sum.saturating_add(entry.count));
        let requests =
            sums.into_iter().sorted().map(|(kind, sum)| format!("{sum} {}", kind.label()));
        let requests = requests.collect_vec();
        let mut sentences = Vec::new();
        sentences
            .extend((!requests.is_empty()).then(|| format!("Requests: {}.", requests.join("; "))));
        let made = self.report.totals().made_in_gaps;
        sentences.extend(
            (made > 0)
                .then(|| format!("Critical objects made while nothing was recorded: {made}.")),
        );
        if sentences.is_empty() {
            return Vec::new();
        }
        sentences.extend((!self.shows_all).then(|| "--all lists them.".into()));
        vec![Block::Paragraph(sentences.join(" "))]
    }
}

/// What a bypass asks of a person, from the most to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Kind {
    Denied,
    Mutated,
    Unknown,
    Allowed,
    Overridden,
    Routine,
    DryRun,
}

fn kind(entry: &Entry) -> Kind {
    match entry.result() {
        _ if entry.dry_run => Kind::DryRun,
        _ if entry.outcome == Outcome::Overridden => Kind::Overridden,
        Some(RecheckResult::Denied) => Kind::Denied,
        Some(RecheckResult::Mutated) => Kind::Mutated,
        _ if entry.class == Class::Routine && entry.subject.resource != "pods" => Kind::Routine,
        Some(RecheckResult::Allowed) => Kind::Allowed,
        Some(RecheckResult::Unknown) | None => Kind::Unknown,
    }
}

impl Kind {
    fn label(self) -> &'static str {
        match self {
            Self::Denied => "that the webhook denies",
            Self::Mutated => "that it would have changed",
            Self::Unknown => "not judged",
            Self::Allowed => "that it allows",
            Self::Overridden => "under an override",
            Self::Routine => "routine, such as leases and statuses",
            Self::DryRun => "as dry runs",
        }
    }
}

fn task(object: &FlaggedObject) -> Block {
    let FlaggedObject { resource, namespace, name, webhook, .. } = object;
    let (mark, verdict) = match (object.result, &object.detail) {
        (RecheckResult::Denied, Some(detail)) => {
            (BAD, sentence(&format!("{webhook} would deny it: {detail}")))
        }
        (RecheckResult::Denied, None) => (BAD, format!("{webhook} would deny it.")),
        _ => (WARNING, format!("It lacks the changes that {webhook} would make.")),
    };
    let verb = match object.operation {
        Operation::Create => "created",
        Operation::Update => "changed",
        Operation::Delete => "deleted",
        Operation::Connect => "connected to",
    };
    let by = object.user.as_ref().map(|user| format!(" by {user}")).unwrap_or_default();
    let place = if namespace.is_empty() { String::new() } else { format!(" in {namespace}") };
    let doubt = object.unconfirmed.iter().map(|why| format!(" It may be gone by now: {why}."));
    let text = format!(
        "The object {resource}/{name}{place} was {verb}{by} at {}. {verdict}{}",
        minute(object.time),
        doubt.format("")
    );
    Block::Item(mark, text, Some(object.command.clone()))
}

fn minute(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M").to_string()
}

fn webhooks(incident: &Incident) -> String {
    match incident.webhooks.iter().join(", ") {
        all if all.is_empty() => "all".into(),
        all if all.len() <= 34 => all,
        _ => first_few(incident.webhooks.iter().map(|name| excerpt(name, 22)), 1),
    }
}

/// At most two causes, so that the line fits.
fn cause(incident: &Incident) -> String {
    let fault = match incident.reason.as_deref() {
        _ if !incident.has_outage => None,
        Some("certificate") => Some("untrusted certificate"),
        Some("connect") => Some("no connection"),
        Some("timeout") => Some("timeouts"),
        Some("handshake") => Some("TLS handshakes failed"),
        Some("status") => Some("HTTP errors"),
        Some(_) => Some("invalid answers"),
        None => Some("apiserver's calls failed"),
    };
    let gaps = [
        (GapKind::GuardDown, "no guard was running"),
        (GapKind::Rescue, "someone ran rescue"),
        (GapKind::GuardUnreached, "guard was unreachable"),
        (GapKind::PolicyCopy, "a policy was skipped"),
        (GapKind::RecordLost, "record was lost"),
        (GapKind::Unsaved, "record was not saved"),
        (GapKind::ReplicaLost, "a replica was killed"),
    ];
    let gaps =
        gaps.into_iter().filter(|(kind, _)| incident.gaps.contains(kind)).map(|(_, words)| words);
    let cause = fault.into_iter().chain(gaps).take(2).join("; ");
    // The only kind of gap that is left comes with every outage, and is no cause of its own there.
    if cause.is_empty() { "some calls failed".into() } else { cause }
}

fn limits(Report { listing, dropped_outages, gaps, running, .. }: &Report) -> Vec<Block> {
    let before = gaps.iter().find(|gap| gap.kind == GapKind::BeforeRecord);
    let unlisted = gaps.iter().flat_map(|gap| &gap.unlisted).unique().count();
    let lines = [
        before.map(|gap| match gap.to {
            Some(start) => format!("The record begins at {} UTC.", minute(start)),
            None => "No guard has kept a record of this span.".into(),
        }),
        (listing.dropped.count > 0).then(|| format!("The record dropped up to {} requests of this span for lack of room. The guard's log and the audit log have them.", listing.dropped.count)),
        (*dropped_outages > 0).then(|| format!("It dropped {dropped_outages} outages or spans with no record, for lack of room.")),
        (!running.is_empty()).then(|| format!("The last {UNSAVED:?} may be missing, and more if the apiserver refuses the guard's writes.")),
        gaps.iter().any(|gap| gap.kind != GapKind::BeforeRecord).then(|| "Where nothing was recorded, only new objects that still exist are found. The audit log has the rest.".into()),
        (unlisted > 0).then(|| "Some kinds of object were not listed, and so not checked; --all names them.".into()),
        listing.bypasses.iter().any(|entry| entry.recheck.is_some()).then(|| "The webhook is asked by a dry run, and some allow every dry run. So \"allows\" does not prove consent.".into()),
        Some("A webhook that fails open by its own failurePolicy is skipped with no trace here.".into()),
    ];
    lines.into_iter().flatten().map(|line| Block::Item("-", line, None)).collect()
}

//! Groups a report's outages and gaps by their cause, so that one event is told once. No I/O.

use std::collections::BTreeSet;
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use super::record::later;
use super::report::{Gap, GapKind, OutageReport, Report};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Incident {
    pub from: Timestamp,
    /// `null` while it lasts.
    pub to: Option<Timestamp>,
    pub webhooks: BTreeSet<String>,
    /// How its webhooks failed, such as `certificate`. `null` where only the apiserver saw that, or none did.
    pub reason: Option<String>,
    pub has_outage: bool,
    /// The ways in which requests may have got in unrecorded.
    pub gaps: Vec<GapKind>,
    /// How many requests the guard admitted. Dry runs changed nothing, and do not count.
    pub admitted: u64,
}

/// Faults that begin this close together are taken for one event, such as a drain or a power loss.
const TOGETHER: Duration = Duration::from_secs(120);

/// The oldest first.
pub fn incidents(report: &Report) -> Vec<Incident> {
    let mut incidents = Vec::<Incident>::new();
    for outage in report.outages.iter().map(Incident::of_outage) {
        match incidents.iter_mut().rfind(|earlier| earlier.shares_cause_with(&outage)) {
            Some(earlier) => earlier.absorb(outage),
            None => incidents.push(outage),
        }
    }
    // Gaps come second, so that a long one cannot chain unrelated outages together.
    let gaps = report.gaps.iter().filter(|gap| gap.kind != GapKind::BeforeRecord);
    for gap in gaps.map(Incident::of_gap) {
        let explains = |incident: &&mut Incident| {
            incident.touches(&gap)
                && (gap.webhooks.is_empty()
                    || !gap.webhooks.is_disjoint(&incident.webhooks)
                    || !incident.has_outage)
        };
        match incidents
            .iter_mut()
            .filter(explains)
            .min_by_key(|incident| incident.from.duration_since(gap.from).abs())
        {
            Some(incident) => incident.absorb(gap),
            None => incidents.push(gap),
        }
    }
    incidents.sort_by_key(|incident| incident.from);
    incidents
}

impl Incident {
    fn of_outage(OutageReport { outage, admitted, bypasses, .. }: &OutageReport) -> Self {
        let dry_runs = bypasses.iter().filter(|entry| entry.dry_run);
        Self {
            from: outage.from,
            to: outage.to,
            webhooks: [outage.webhook.clone()].into(),
            reason: outage.reason.clone(),
            has_outage: true,
            gaps: Vec::new(),
            admitted: dry_runs.fold(*admitted, |left, entry| left.saturating_sub(entry.count)),
        }
    }

    fn of_gap(gap: &Gap) -> Self {
        Self {
            from: gap.from,
            to: gap.to,
            webhooks: gap.webhook.iter().cloned().collect(),
            reason: None,
            has_outage: false,
            gaps: vec![gap.kind],
            admitted: 0,
        }
    }

    /// `next` began no earlier than this.
    fn shares_cause_with(&self, next: &Self) -> bool {
        let is_same_fault =
            self.reason == next.reason || self.reason.is_none() || next.reason.is_none();
        let is_relapse = !self.webhooks.is_disjoint(&next.webhooks) && self.touches(next);
        is_same_fault && (is_relapse || next.from <= later(self.from, TOGETHER))
    }

    fn touches(&self, other: &Self) -> bool {
        let reaches = |first: &Self, second: &Self| {
            first.to.is_none_or(|end| second.from <= later(end, TOGETHER))
        };
        reaches(self, other) && reaches(other, self)
    }

    fn absorb(&mut self, other: Self) {
        self.from = self.from.min(other.from);
        self.to = self.to.zip(other.to).map(|(own, other)| own.max(other));
        self.webhooks.extend(other.webhooks);
        self.reason = self.reason.take().or(other.reason);
        self.gaps = self.gaps.iter().copied().chain(other.gaps).unique().collect();
        self.admitted = self.admitted.saturating_add(other.admitted);
    }
}

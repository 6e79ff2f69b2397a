//! The one screen of `status`: the answers, a line for each webhook, and the problems.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use itertools::Itertools;
use jiff::Timestamp;

use crate::admin::Status;
use crate::cli::output::{BAD, GOOD, UNKNOWN, WARNING, labelled, mark, paragraphs, titled};
use crate::operations::status::overview::{Blocked, ColdStart, Health, Overview, Webhook};
use crate::operations::status::stored::Stored;
use crate::text::{ago, counted, elapsed, excerpt, first_few};

/// A mark, and what follows the question.
type Answer = (&'static str, String);

/// Webhooks with nothing wrong are left out beyond this many lines, so that the problems stay in sight.
const ROWS: usize = 15;

pub fn of_cluster(stored: &Stored, overview: &Overview, is_verbose: bool) -> String {
    let heard = stored.replicas.first().map_or(stored.now, |replica| replica.seen);
    let heard = ago(heard, stored.now);
    let guard = match stored.running().count() {
        0 => (BAD, format!("No replica is running. The last was heard from {heard}.")),
        count => (GOOD, format!("{} running, last heard from {heard}.", counted(count, "replica"))),
    };
    render(overview, guard, is_verbose, stored.now)
}

pub fn of_replica(
    status: &Status,
    overview: &Overview,
    is_verbose: bool,
    now: Timestamp,
) -> String {
    let guard = if status.ready {
        (GOOD, "This replica is ready. `webhook-guard status --cluster` shows all of them.".into())
    } else {
        (WARNING, "This replica is not ready: it is starting or stopping.".into())
    };
    render(overview, guard, is_verbose, now)
}

/// For a fleet's table.
pub fn summary(overview: &Overview) -> String {
    let names = |names: &BTreeSet<String>| first_few(names, 2);
    match (&overview.blocked, &overview.cold_start, overview.problems.first()) {
        (Blocked::Yes(down), ..) => format!("BLOCKED by {}", names(down)),
        (Blocked::Partly(down), ..) => format!("Only critical requests get past {}", names(down)),
        (.., Some(problem)) => problem.text.lines().next().unwrap_or_default().into(),
        (_, ColdStart::Blocked(by), _) => format!("A cold start would be stopped by {}", names(by)),
        _ => format!("No problems with {}", counted(overview.webhooks.len(), "webhook")),
    }
}

fn render(overview: &Overview, guard: Answer, is_verbose: bool, now: Timestamp) -> String {
    let answers = [
        ("Blocked now:", blocked(&overview.blocked)),
        ("Cold start:", cold_start(&overview.cold_start)),
        ("Guard:", guard),
    ];
    let answer = |(question, (mark, text)): (&str, Answer)| {
        labelled(&format!("{mark} {question:13}"), &text)
    };
    let problems = overview.problems.iter();
    let problems =
        problems.map(|it| labelled(&format!("{} ", mark(Some(it.severity))), &it.to_string()));
    let notes = overview.notes.iter().map(|note| labelled("- ", note));
    paragraphs([
        answers.map(answer).join("\n"),
        webhooks(&overview.webhooks, if is_verbose { usize::MAX } else { ROWS }, now),
        section("Problems:", problems).unwrap_or("No problems.".into()),
        section("Notes:", notes).unwrap_or_default(),
    ])
}

fn section(title: &str, mut items: impl Iterator<Item = String>) -> Option<String> {
    let items = items.join("\n");
    (!items.is_empty()).then(|| format!("{title}\n{items}"))
}

fn blocked(blocked: &Blocked) -> Answer {
    match blocked {
        Blocked::No => (GOOD, "No. No webhook is known to be failing.".into()),
        Blocked::Partly(down) => (
            BAD,
            format!(
                "Partly. {} down. Critical requests (kube-system, the CNI, nodes) get through, and others that need it are refused.",
                subject(down)
            ),
        ),
        Blocked::Yes(down) => {
            (BAD, format!("YES. {} down, and the cluster cannot heal by itself.", subject(down)))
        }
        Blocked::Unknown => (UNKNOWN, "Not known. `webhook-guard doctor` checks that.".into()),
    }
}

fn cold_start(cold_start: &ColdStart) -> Answer {
    match cold_start {
        ColdStart::Recovers => (GOOD, "Recovers. If every pod were lost, no webhook would stop the restart.".into()),
        ColdStart::RecoversPastNamed => (
            UNKNOWN,
            "No webhook that is listed here would stop it. `webhook-guard drill` checks the others.".into(),
        ),
        ColdStart::Blocked(by) => (
            WARNING,
            format!("Does NOT recover. If every pod were lost, {} would stop the restart.", first_few(by, 3)),
        ),
        ColdStart::Unknown => (UNKNOWN, "Not known. `webhook-guard drill` checks that.".into()),
    }
}

fn subject(names: &BTreeSet<String>) -> String {
    format!("{} {}", first_few(names, 3), if names.len() == 1 { "is" } else { "are" })
}

fn webhooks(all: &[Webhook], limit: usize, now: Timestamp) -> String {
    let mark = |webhook: &Webhook| match webhook.health {
        Health::Down(_) => BAD,
        Health::SomeCallsFail | Health::SomePodsDown { .. } => WARNING,
        Health::Up | Health::Unknown if webhook.falls_short => WARNING,
        Health::Up | Health::Unknown => GOOD,
    };
    let row = |webhook: &Webhook| {
        let health = match webhook.health {
            Health::Down(Some(Reverse(since))) => format!("DOWN for {}", elapsed(since, now)),
            Health::Down(None) => "DOWN".into(),
            Health::SomeCallsFail => "some calls fail".into(),
            Health::SomePodsDown { down, all } => format!("{} of {all} up", all - down),
            Health::Up => "up".into(),
            Health::Unknown => "-".into(),
        };
        [
            format!("{} {}", mark(webhook), excerpt(&webhook.name, 50)),
            health,
            webhook.protection.into(),
        ]
    };
    let shown = all.iter().filter(|webhook| mark(webhook) != GOOD).count().max(limit);
    let table = titled(["  WEBHOOK", "HEALTH", "PROTECTION"], all.iter().take(shown).map(row));
    match all.len().saturating_sub(shown) {
        0 => table,
        more => format!("{table}\n  and {more} more with nothing wrong; --verbose lists them"),
    }
}

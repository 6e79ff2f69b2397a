//! Runs a command on several clusters side by side, and sums them up with the worst first.

use std::cmp::Reverse;
use std::error::Error;
use std::io::IsTerminal;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::CommandResult;
use super::output::{
    Format, MAX_WIDTH, UNKNOWN, complain, labelled, mark, paragraphs, say, say_json, show_progress,
    table,
};
use crate::analysis::Severity;
use crate::k8s::Access;
use crate::shell::program;
use crate::text::{counted, excerpt, first_few};

#[derive(clap::Args)]
pub struct Fleet {
    #[command(flatten)]
    pub access: Access,
    /// Every context of the kubeconfig, side by side. Exit 2 if one cannot be checked, else 1 if one fails
    #[arg(long, conflicts_with = "contexts")]
    all_contexts: bool,
}

/// What a command makes of one cluster.
pub struct Checked {
    pub passes: bool,
    pub worst: Option<Severity>,
    /// It cannot heal by itself, which puts it before other clusters with errors.
    pub is_blocked: bool,
    /// One line.
    pub summary: String,
    pub text: String,
    pub json: Value,
}

/// Each context, with what was found there or why it could not be checked. In the kubeconfig's order.
pub struct Results(pub Vec<(String, Result<Checked, String>)>);

const AT_ONCE: usize = 32;
/// Each call has its own deadline. This is for a login that waits for someone.
const LIMIT: Duration = Duration::from_secs(300);
/// Between lines of progress in a log, where each stays.
const PROGRESS_GAP: Duration = Duration::from_secs(10);
/// Clusters with nothing wrong are left out beyond this many lines, so that the rest fit one screen.
const ROWS: usize = 25;

impl Fleet {
    pub fn is_several(&self) -> bool {
        self.all_contexts || self.access.contexts.len() > 1
    }

    /// Prints each cluster's text as it comes, and then the summary.
    pub fn run(
        &self,
        format: Format,
        check: impl AsyncFn(&Access) -> Result<Checked, Box<dyn Error>> + Sync,
    ) -> CommandResult {
        let results = self.check_all(check, |context, result| {
            if format == Format::Text {
                let text = result
                    .as_ref()
                    .map_or_else(|why| labelled("", why), |checked| checked.text.clone());
                say(&format!("=== {}\n\n{text}\n", excerpt(context, 200)));
            }
        })?;
        match format {
            Format::Json => say_json(&results.json())?,
            Format::Text => say(&results.table(usize::MAX)),
        }
        results.command_result()
    }

    /// Each cluster gets a thread, so that one's analysis makes no other miss a deadline.
    pub fn check_all(
        &self,
        check: impl AsyncFn(&Access) -> Result<Checked, Box<dyn Error>> + Sync,
        on_result: impl Fn(&str, &Result<Checked, String>),
    ) -> Result<Results, Box<dyn Error>> {
        let contexts = if self.all_contexts {
            self.access.all_contexts()?
        } else {
            self.access.contexts.clone()
        };
        let contexts = Vec::from_iter(contexts.into_iter().unique());
        if contexts.is_empty() {
            return Err(
                "the kubeconfig has no contexts; give --kubeconfig or set KUBECONFIG".into()
            );
        }
        let queue = Mutex::new(contexts.iter());
        let runtime = Handle::current();
        let (sender, finished) = mpsc::channel();
        let mut results = Vec::new();
        std::thread::scope(|scope| {
            for sender in std::iter::repeat_n(sender, AT_ONCE.min(contexts.len())) {
                let queue = &queue;
                let runtime = &runtime;
                let check = &check;
                scope.spawn(move || {
                    for context in std::iter::from_fn(|| queue.lock().next()) {
                        let access = self.access.with_context(context);
                        let checked = runtime
                            .block_on(async { tokio::time::timeout(LIMIT, check(&access)).await });
                        let checked = checked
                            .unwrap_or_else(|_| Err(format!("no result within {LIMIT:?}").into()));
                        let _ = sender.send((context, checked.map_err(|error| error.to_string())));
                    }
                });
            }
            show_progress(&format!("0 of {} clusters done", contexts.len()));
            let mut told = Instant::now();
            for (context, checked) in finished {
                show_progress("");
                on_result(context, &checked);
                results.push((context.clone(), checked));
                let done = format!("{} of {} clusters done", results.len(), contexts.len());
                if std::io::stderr().is_terminal() {
                    show_progress(&done);
                } else if told.elapsed() >= PROGRESS_GAP || results.len() == contexts.len() {
                    complain(&done);
                    told = Instant::now();
                }
            }
        });
        show_progress("");
        results.sort_by_key(|(context, _)| contexts.iter().position(|listed| listed == context));
        Ok(Results(results))
    }
}

impl Results {
    pub fn worst_first(&self) -> impl Iterator<Item = &(String, Result<Checked, String>)> {
        self.0.iter().sorted_by_key(|(_, result)| {
            Reverse((rank(result), result.as_ref().is_ok_and(|checked| checked.is_blocked)))
        })
    }

    /// One screen: the totals, a line for each cluster, and the command that shows the worst in full.
    /// `flag_for_all` lists every cluster, and `shows_all` says that it was given.
    pub fn overview(
        &self,
        access: &Access,
        command: &str,
        (flag_for_all, shows_all): (&str, bool),
    ) -> String {
        let troubled = self.0.iter().filter(|(_, result)| rank(result) > 0).count();
        let rows = if shows_all { usize::MAX } else { troubled.max(ROWS) };
        let mut table = self.table(rows);
        if self.0.len() > rows {
            let more = self.0.len() - rows;
            table += &format!("\n  and {more} more with nothing wrong; {flag_for_all} lists them");
        }
        let worst = self.worst_first().next().filter(|(_, result)| rank(result) > 0);
        let next = worst.map(|(context, _)| {
            let flags = access.with_context(context).flags();
            format!("To see the first in full:\n  {} {command}{flags}", program())
        });
        paragraphs([self.totals(), table, next.unwrap_or_default()])
    }

    pub fn totals(&self) -> String {
        let labels = ["with nothing wrong", "with warnings", "not checked", "with errors"];
        let counts = self.0.iter().counts_by(|(_, result)| rank(result));
        let counts = counts.into_iter().sorted().rev();
        let counts = counts.map(|(rank, count)| format!("{count} {}", labels[rank])).join(", ");
        format!("{}: {counts}.", counted(self.0.len(), "cluster"))
    }

    fn table(&self, rows: usize) -> String {
        let shown =
            Vec::from_iter(self.worst_first().take(rows).map(|(context, result)| match result {
                Ok(checked) => (mark(checked.worst), excerpt(context, 70), checked.summary.clone()),
                Err(why) => (UNKNOWN, excerpt(context, 70), format!("Not checked: {why}")),
            }));
        let widest =
            shown.iter().map(|(_, context, _)| context.chars().count()).fold(7, usize::max);
        // The mark, the gaps and an ellipsis take five columns.
        let room = MAX_WIDTH - widest - 5;
        let lines = shown
            .iter()
            .map(|(mark, context, summary)| [format!("{mark} {context}"), excerpt(summary, room)]);
        table(&Vec::from_iter([["  CONTEXT".into(), "SUMMARY".into()]].into_iter().chain(lines)))
    }

    pub fn json(&self) -> Value {
        let cluster = |(context, result): &(_, Result<Checked, _>)| {
            let report = result.as_ref().ok().map(|checked| &checked.json);
            let error = result.as_ref().err();
            json!({"context": context, "exitCode": exit_code(result), "result": report, "error": error})
        };
        json!({"exitCode": self.exit_code(), "clusters": Vec::from_iter(self.0.iter().map(cluster))})
    }

    fn exit_code(&self) -> u8 {
        self.0.iter().map(|(_, result)| exit_code(result)).max().unwrap_or(0)
    }

    pub fn command_result(&self) -> CommandResult {
        let away = self.0.iter().filter(|(_, result)| result.is_err());
        let away = Vec::from_iter(away.map(|(context, _)| context));
        if away.is_empty() {
            return Ok(self.exit_code() == 0);
        }
        let all = self.0.len();
        Err(format!(
            "{} of {all} clusters could not be checked: {}",
            away.len(),
            first_few(&away, 6)
        )
        .into())
    }
}

fn exit_code(result: &Result<Checked, String>) -> u8 {
    result.as_ref().map_or(2, |checked| u8::from(!checked.passes))
}

/// A cluster that could not be checked may be in any state, so only a known error is worse.
fn rank(result: &Result<Checked, String>) -> usize {
    match result.as_ref().map(|checked| checked.worst) {
        Ok(None) => 0,
        Ok(Some(Severity::Warning)) => 1,
        Err(_) => 2,
        Ok(Some(Severity::Error)) => 3,
    }
}

//! Runs `doctor` or `drill` on several clusters side by side, and sums them up.

use std::error::Error;
use std::io::IsTerminal;
use std::sync::mpsc;
use std::time::Duration;

use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::CommandResult;
use super::output::{Format, complain, labelled, say, say_json, show_progress, titled};
use crate::k8s::Access;
use crate::text::{excerpt, first_few};

#[derive(clap::Args)]
pub struct Fleet {
    #[command(flatten)]
    pub access: Access,
    /// Every context of the kubeconfig, side by side. Exit 2 if one cannot be checked, else 1 if one fails
    #[arg(long, conflicts_with_all = ["contexts", "filename"])]
    all_contexts: bool,
}

/// What a command makes of one cluster.
pub struct Checked {
    pub passes: bool,
    /// One line.
    pub verdict: String,
    pub text: String,
    pub json: Value,
}

const AT_ONCE: usize = 32;
/// Each call has its own deadline. This is for a login that waits for someone.
const LIMIT: Duration = Duration::from_secs(300);

impl Fleet {
    pub fn is_several(&self) -> bool {
        self.all_contexts || self.access.contexts.len() > 1
    }

    /// Each cluster gets a thread, so that one's analysis makes no other miss a deadline.
    pub fn run(
        &self,
        format: Format,
        check: impl AsyncFn(&Access) -> Result<Checked, Box<dyn Error>> + Sync,
    ) -> CommandResult {
        let contexts = if self.all_contexts {
            self.access.all_contexts()?
        } else {
            self.access.contexts.clone()
        };
        let contexts = Vec::from_iter(contexts.iter().unique());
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
                        let _ = sender.send((*context, checked.map_err(|error| error.to_string())));
                    }
                });
            }
            show_progress(&format!("0 of {} clusters done", contexts.len()));
            for (context, checked) in finished {
                show_progress("");
                if format == Format::Text {
                    let text =
                        checked.as_ref().map_or_else(|why| labelled("", why), |it| it.text.clone());
                    say(&format!("=== {}\n\n{text}\n", excerpt(context, 200)));
                }
                results.push((context, checked));
                let done = format!("{} of {} clusters done", results.len(), contexts.len());
                if std::io::stderr().is_terminal() { show_progress(&done) } else { complain(&done) }
            }
        });
        show_progress("");
        results.sort_by_key(|(context, _)| contexts.iter().position(|it| it == context));
        summarise(format, &results)
    }
}

fn summarise(format: Format, results: &[(&String, Result<Checked, String>)]) -> CommandResult {
    let code = |result: &Result<Checked, _>| result.as_ref().map_or(2, |it| u8::from(!it.passes));
    let worst = results.iter().map(|(_, result)| code(result)).max().unwrap_or(0);
    match format {
        Format::Json => {
            let cluster = |(context, result): &(_, Result<Checked, _>)| {
                let report = result.as_ref().ok().map(|it| &it.json);
                let error = result.as_ref().err();
                json!({"context": context, "exitCode": code(result), "result": report, "error": error})
            };
            say_json(
                &json!({"exitCode": worst, "clusters": Vec::from_iter(results.iter().map(cluster))}),
            )?;
        }
        Format::Text => {
            let row = |(context, result): &(&String, Result<Checked, String>)| {
                let said =
                    result.as_ref().map_or_else(|why| excerpt(why, 80), |it| it.verdict.clone());
                [
                    (*context).clone(),
                    ["ok", "FAILED", "NOT CHECKED"][usize::from(code(result))].into(),
                    said,
                ]
            };
            say(&titled(["CONTEXT", "RESULT", "SUMMARY"], results.iter().map(row)));
        }
    }
    let away = Vec::from_iter(
        results.iter().filter(|(_, result)| result.is_err()).map(|(context, _)| context),
    );
    if away.is_empty() {
        Ok(worst == 0)
    } else {
        Err(format!(
            "{} of {} clusters could not be checked: {}",
            away.len(),
            results.len(),
            first_few(away, 6)
        )
        .into())
    }
}

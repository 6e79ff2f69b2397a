//! Runs doctor's checks on a timer.
//!
//! They get a thread, a runtime and a client of their own, so that neither a large cluster nor a
//! failure can hold up a request.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::admin::Guard;
use crate::config::{Doctor, File};
use crate::doctor::{self, Criteria, Finding, Gap, Report, Survey, Unchecked, Via};
use crate::k8s::{Access, Trouble};
use crate::sync::Lock;

/// Stops when dropped.
pub struct Checkups(watch::Sender<File>);

/// The longest wait after a run that could read nothing.
const RETRY: Duration = Duration::from_secs(30);

impl Checkups {
    pub fn start(guard: Arc<Guard>, file: File, access: Access) -> io::Result<Self> {
        let (files, receiver) = watch::channel(file);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let runtime = Detached(Some(runtime));
        std::thread::Builder::new().name("doctor".into()).spawn(move || {
            let runtime = runtime;
            runtime.0.as_ref().inspect(|runtime| runtime.block_on(run(&guard, receiver, &access)));
        })?;
        Ok(Self(files))
    }

    /// A change starts a new run at once.
    pub fn reconfigure(&self, file: &File) {
        if *self.0.borrow() != *file {
            self.0.send_replace(file.clone());
        }
    }
}

/// A runtime that ends without waiting, whether for a hung DNS look-up or inside another runtime.
struct Detached(Option<tokio::runtime::Runtime>);

impl Drop for Detached {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

async fn run(guard: &Guard, mut files: watch::Receiver<File>, access: &Access) {
    loop {
        let file = files.borrow_and_update().clone();
        let repeat = async {
            let Some(settings) = file.doctor else {
                *guard.findings.locked() = None;
                return std::future::pending::<()>().await;
            };
            loop {
                let outcome = once(&file, settings, access).await;
                let interval = settings.interval.0;
                let pause = if outcome.is_ok() { interval } else { interval.min(RETRY) };
                publish(guard, outcome);
                sleep_until(Instant::now() + pause).await;
            }
        };
        tokio::select! {
            () = repeat => {}
            changed = files.changed() => if changed.is_err() { return },
        }
    }
}

async fn once(file: &File, settings: Doctor, access: &Access) -> Result<Report, Trouble> {
    let criteria = Criteria {
        config: Some(file.clone()),
        expiry_window: settings.expiry_window.0,
        access: Access::default(),
    };
    let survey = Survey {
        via: Via::Auto,
        patience: settings.timeout.0,
        is_unattended: true,
        progress: &|_| {},
    };
    let facts = doctor::gather(&access.connect().await?, &criteria, &survey).await?;
    Ok(doctor::check(&facts, &criteria))
}

/// Logs what is new. A failed run keeps the last findings, so that no alert resolves by mistake.
fn publish(guard: &Guard, outcome: Result<Report, Trouble>) {
    let last = guard.findings.locked().clone().unwrap_or_default();
    let report = outcome.unwrap_or_else(|trouble| Report {
        unchecked: vec![Unchecked::new(Gap::Unreadable, "the cluster", trouble.to_string())],
        complete: false,
        ..last.clone()
    });
    let is_same = |a: &Finding, b: &Finding| {
        (a.code, a.severity, &a.object) == (b.code, b.severity, &b.object)
    };
    for found in
        report.findings.iter().filter(|new| !last.findings.iter().any(|old| is_same(old, new)))
    {
        tracing::warn!(
            code = found.code.label(),
            severity = found.severity.label(),
            kind = found.object.kind,
            name = found.object.name,
            summary = found.summary,
            "doctor has a finding; `webhook-guard doctor` prints the evidence and the cure"
        );
    }
    for gap in
        report.unchecked.iter().filter(|new| last.unchecked.iter().all(|old| old.what != new.what))
    {
        tracing::warn!(what = gap.what, why = gap.why, "doctor could not check something");
    }
    *guard.findings.locked() = Some(report);
}

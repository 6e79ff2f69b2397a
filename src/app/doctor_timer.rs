//! Runs doctor's checks on a timer.
//!
//! They get a thread, a runtime and a client of their own, so that neither a large cluster nor a
//! failure can hold up a request.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;

use crate::admin::Guard;
use crate::analysis::{Finding, Report};
use crate::config::{Doctor, File};
use crate::k8s::Access;
use crate::k8s::snapshot::Purpose;
use crate::model::{Gap, Unchecked};
use crate::operations::doctor::{self, Options, Via};
use crate::task::{contained, supervised};

/// Stops when dropped.
pub struct Timer(watch::Sender<File>);

/// The longest wait after a run that could read nothing.
const RETRY: Duration = Duration::from_secs(30);
/// The same stack as the main thread. In a debug build, the checks overflow a thread's default.
const STACK_BYTES: usize = 8 << 20;

impl Timer {
    pub fn start(guard: Arc<Guard>, file: File, access: Access) -> io::Result<Self> {
        let (files, receiver) = watch::channel(file);
        let (started, start) = std::sync::mpsc::channel::<Runtime>();
        std::thread::Builder::new().name("doctor".into()).stack_size(STACK_BYTES).spawn(
            move || {
                let Ok(runtime) = start.recv() else { return };
                runtime.block_on(supervised("doctor", run(&guard, receiver, &access)));
                // A DNS look-up that hangs must not keep the thread.
                runtime.shutdown_background();
            },
        )?;
        // Built last, since a runtime cannot be dropped here if the thread fails to start.
        let _ = started.send(Builder::new_current_thread().enable_all().build()?);
        Ok(Self(files))
    }

    /// A change starts a new run at once.
    pub fn reconfigure(&self, file: &File) {
        if *self.0.borrow() != *file {
            self.0.send_replace(file.clone());
        }
    }
}

async fn run(guard: &Guard, mut files: watch::Receiver<File>, access: &Access) {
    loop {
        let file = files.borrow_and_update().clone();
        let repeat = async {
            let Some(settings) = file.doctor else {
                *guard.findings.lock() = None;
                return std::future::pending::<()>().await;
            };
            loop {
                let outcome = once(&file, settings, access).await;
                let interval = settings.interval.0;
                let pause = if outcome.is_ok() { interval } else { interval.min(RETRY) };
                publish(guard, outcome);
                tokio::time::sleep(pause).await;
            }
        };
        tokio::select! {
            () = repeat => {}
            changed = files.changed() => if changed.is_err() { return },
        }
    }
}

/// A panic fails this run alone. The checks read what tenants write, and must not end the guard.
async fn once(file: &File, settings: Doctor, access: &Access) -> Result<Report, String> {
    let criteria = doctor::criteria(Some(file), settings.expiry_window.0, &Access::default());
    let options = Options {
        via: Via::Auto,
        timeout: settings.timeout.0,
        purpose: Purpose::Timer,
        progress: &|_| {},
    };
    match contained(doctor::check_cluster(access, &criteria, &options)).await {
        Some(checked) => checked.map_err(|error| error.to_string()),
        None => Err("a check panicked; report the panic in the guard's log".into()),
    }
}

/// Logs what is new. A failed run keeps the last findings, so that no alert resolves by mistake.
fn publish(guard: &Guard, outcome: Result<Report, String>) {
    let last = guard.findings.lock().clone().unwrap_or_default();
    let report = outcome.unwrap_or_else(|error| Report {
        unchecked: vec![Unchecked::new(Gap::Unreadable, "the cluster", error)],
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
            code = found.code.as_ref(),
            severity = found.severity.as_ref(),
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
    *guard.findings.lock() = Some(report);
}

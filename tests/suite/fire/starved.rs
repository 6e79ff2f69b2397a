//! A host that is short of descriptors, CPU, a log reader or a steady clock.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};
use serde_json::json;

use super::duration;
use crate::support::apiserver::{Cluster, VALIDATING};
use crate::support::guard::Setup;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, review, under_traffic, wait_for, wait_until};

fn denied() -> String {
    review::pod("kube-system", "deny-me")
}

#[test]
fn out_of_descriptors_it_bypasses_nothing_and_recovers() {
    let webhook = Webhook::start();
    let guard = Setup::before(&webhook).start();
    // This opens a connection to the guard, and none to the webhook.
    assert_eq!(guard.post("").status, 400);
    let (pid, maximum) =
        (Pid::from_child(&guard.process.child), getrlimit(Resource::Nofile).maximum);
    prlimit(Some(pid), Resource::Nofile, Rlimit { current: Some(3), maximum }).unwrap();
    // It cannot read its own config either, which takes it longer to notice than two probes do.
    guard.await_line("Too many open files");
    (0..10)
        .for_each(|_| assert_has(&guard.post(denied()).message(), &["short of file descriptors"]));
    let waiting = guard.client.clone().http2().spawn_post("/", denied());

    prlimit(Some(pid), Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    assert!(
        crate::support::RUNTIME.block_on(waiting).unwrap().unwrap().is_denial()
            && guard.post(denied()).is_denial()
    );
    wait_until("the config is readable again", || guard.metric("config_valid", &[]) == Some(1.0));
    assert!(guard.count("bypassed") == 0.0 && guard.lines("\"healthy\"").is_empty());
}

#[test]
fn with_a_log_reader_that_has_stopped_it_serves_on_and_can_stop() {
    let mut webhook = Webhook::start();
    let mut setup = Setup::before(&webhook);
    let pipe = setup.folder.path("pipe");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let nonblocking = rustix::fs::OFlags::NONBLOCK.bits().cast_signed();
    let mut never_read = std::fs::File::options()
        .read(true)
        .write(true)
        .custom_flags(nonblocking)
        .open(&pipe)
        .unwrap();
    while never_read.write(b".").is_ok() {}
    setup.prelude = format!("exec >{pipe} 2>&1");
    let mut guard = setup
        .with(json!({"routes": [{"probe": {"interval": "1h"}}], "rechecks": {"enabled": false}}))
        .start();

    // Each round logs two changes of health, and together they are more than the queue holds.
    webhook.answer(|seen| {
        if seen.name() == "cni" {
            crate::support::webhook::Answer::body(500, "")
        } else {
            seen.allow()
        }
    });
    for _ in 0..1100 {
        (0..3).for_each(|_| assert!(guard.post(review::critical()).is_bypass()));
        guard.post(review::ordinary()).ok();
    }
    webhook.inject(Fault::Refused);
    assert!(guard.post(review::critical()).is_bypass());
    guard.process.signal("TERM");
    assert!(wait_for("it exits", || guard.process.child.try_wait().unwrap()).success());
}

#[test]
fn with_a_tenth_of_a_cpu_it_gives_real_verdicts_and_survives_an_outage() {
    let mut webhook = Webhook::start();
    let guard =
        Setup::before(&webhook).with(json!({"routes": [{"probe": {"interval": "2s"}}]})).start();
    let pid = Pid::from_child(&guard.process.child);
    // What the kernel does under a limit of 100m to a process that uses all of it. It needs no root.
    let throttle = || {
        for (signal, millis) in [(Signal::STOP, 90), (Signal::CONT, 10)] {
            kill_process(pid, signal).unwrap();
            std::thread::sleep(Duration::from_millis(millis));
        }
    };
    under_traffic(throttle, || {
        let end = Instant::now() + duration(3, 0.02);
        under_traffic(
            || drop(guard.post(review::ordinary()).ok()),
            || {
                while Instant::now() < end {
                    assert!(guard.post(denied()).is_denial());
                }
            },
        );
        webhook.inject(Fault::Hung);
        assert!(guard.post(denied()).is_bypass());
        webhook.cure();
        wait_until("it is enforced again", || guard.post(denied()).is_denial());
    });
}

/// Moves the wall clock of one process by the seconds in `$CLOCK_FILE`.
const CLOCK_SHIM: &str = r#"
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *time) {
  int result = syscall(SYS_clock_gettime, clock, time);
  long seconds = 0;
  FILE *file = clock == CLOCK_REALTIME ? fopen(getenv("CLOCK_FILE"), "r") : NULL;
  if (file && fscanf(file, "%ld", &seconds) == 1) time->tv_sec += seconds;
  if (file) fclose(file);
  return result;
}
"#;

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_clock_that_jumps_costs_neither_the_ca_nor_the_protection() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    // With a witness, it might fall back to standby instead.
    cluster.grant_chart_rbac("protect[0].name=hook,witness=false");
    cluster.install("hook", &webhook, &json!({}));
    let mut setup = Setup::protecting(&cluster, &["hook"], "split");
    let (shim, source) = (setup.folder.path("clock.so"), setup.folder.write("clock.c", CLOCK_SHIM));
    assert!(
        Command::new("cc")
            .args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o", &shim, &source])
            .status()
            .unwrap()
            .success()
    );
    // The image's build is static, and so would not load the shim.
    setup.binary = env!("CARGO_BIN_EXE_webhook-guard").into();
    setup.prelude =
        format!("export LD_PRELOAD={shim} CLOCK_FILE={}", setup.folder.write("offset", "0"));
    let guard = setup.start();
    guard.await_state("protected");
    cluster.await_admission();
    let stored = || {
        (
            cluster.get("/api/v1/namespaces/kube-system/secrets/webhook-guard-ca").json(),
            cluster.configuration(VALIDATING, "hook--guard"),
        )
    };
    let before = stored();

    const TWO_YEARS: i64 = 2 * 365 * 86_400;
    for (offset, code) in [(TWO_YEARS, "expired"), (-TWO_YEARS, "not-yet-valid")] {
        guard.folder.write("offset", offset.to_string());
        wait_until("it misjudges the webhook's dates", || {
            guard.status()["routes"][0]["certificate"]["problem"]["code"] == code
        });
        guard.await_health(false);
        assert!(
            cluster.try_pod("kube-system", "cni").is_bypass()
                && cluster.try_pod("shop", "deny-me").is_denial()
        );
        // The CA's keeper has had its turns by the time that each of two routes has failed 20 more probes.
        let failures = || guard.metric("backend_failures_total", &[]).unwrap();
        let enough = failures() + 40.0;
        wait_until("some seconds have passed", || failures() >= enough);
        guard.folder.write("offset", "0");
        guard.await_health(true);
        assert!(cluster.try_pod("kube-system", "deny-me").is_denial());
    }
    assert_eq!(stored(), before);
}

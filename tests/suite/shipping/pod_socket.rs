//! Two pods on one node share their ports, and each must still answer for itself.

use std::process::Command;

use serde_json::json;

use crate::support::client::Client;
use crate::support::guard::{self, Setup};
use crate::support::webhook::Webhook;
use crate::support::{Folder, Process, assert_has, review, wait_until};

struct Pod {
    process: Process,
    socket: String,
}

impl Pod {
    fn start(folder: &Folder, name: &str) -> Self {
        let socket = folder.path(&format!("{name}.socket"));
        let mut serve = inside(&socket, &["serve", "--config", &folder.path("config.yaml")]);
        let pod = Self {
            process: Process::spawn(&mut serve, folder.path(&format!("{name}.log"))),
            socket,
        };
        wait_until("the pod is ready", || pod.probe("ready") == 0);
        pod
    }

    fn probe(&self, check: &str) -> i32 {
        let output = inside(&self.socket, &["status", "--probe", check]).output().unwrap();
        output.status.code().unwrap()
    }
}

fn inside(socket: &str, args: &[&str]) -> Command {
    let mut command = guard::command();
    command.env("WEBHOOK_GUARD_SOCKET", socket).args(args);
    command
}

fn shared_ports(webhook: &Webhook) -> Setup {
    let setup = Setup::before(webhook).with(json!({"reusePort": true, "drainDelay": "300s"}));
    setup.folder.write("config.yaml", setup.config.to_string());
    setup
}

#[test]
fn a_probe_reaches_its_own_pod_and_scrapes_one_pod_at_a_time() {
    let webhook = Webhook::start();
    let setup = shared_ports(&webhook);
    let old = Pod::start(&setup.folder, "old");
    Client::tls(setup.listen, &setup.ca.pem()).post("/validate", review::ordinary()).ok();
    let new = Pod::start(&setup.folder, "new");

    let admin = Client::plain(setup.config["admin"].as_str().unwrap().parse().unwrap());
    let shows_count = |count| {
        let line =
            format!("webhook_guard_request_duration_seconds_count{{route=\"hook\"}} {count}\n");
        admin.send("GET", "/metrics", &[], "").is_ok_and(|reply| reply.text().contains(&line))
    };
    wait_until("the review is counted", || shows_count(1));
    assert!((0..30).all(|_| shows_count(1)));

    old.process.signal("TERM");
    wait_until("the old pod is draining", || old.probe("ready") == 1);
    assert_eq!((old.probe("live"), new.probe("ready")), (0, 0));
    drop(old);
    wait_until("the new pod has the admin port", || shows_count(0));
    let status = inside(&new.socket, &["status"]).output().unwrap();
    assert_has(&String::from_utf8(status.stdout).unwrap(), &["ready", "hook"]);
}

#[test]
fn a_restart_reuses_its_socket_but_nothing_else_is_replaced() {
    let webhook = Webhook::start();
    let Setup { folder, .. } = shared_ports(&webhook);
    drop(Pod::start(&folder, "pod"));
    let running = Pod::start(&folder, "pod");

    let config = folder.path("config.yaml");
    for taken in [&running.socket, &config] {
        let output = inside(taken, &["serve", "--config", &config]).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        let said = String::from_utf8(output.stderr).unwrap();
        assert_has(&said, &["WEBHOOK_GUARD_SOCKET", "unused path"]);
    }
    assert_eq!(running.probe("live"), 0);
    assert_has(&folder.read("config.yaml"), &["reusePort"]);
}

#[test]
fn a_guard_with_a_socket_shows_users_and_objects_to_no_process_on_its_node() {
    let webhook = Webhook::start();
    let setup = shared_ports(&webhook);
    let pod = Pod::start(&setup.folder, "pod");
    let admin = Client::plain(setup.config["admin"].as_str().unwrap().parse().unwrap());
    let statuses =
        ["/status", "/bypasses", "/metrics", "/readyz"].map(|path| admin.get(path).status);
    assert_eq!(statuses, [403, 403, 200, 200]);
    assert!(inside(&pod.socket, &["status", "-o", "json"]).output().unwrap().status.success());
}

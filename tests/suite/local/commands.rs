//! `demo`, `explain`, and what every command has in common.

use crate::support::guard::{self, run, run_with_input};
use crate::support::{Folder, Process, assert_has, flowed, review, wait_for};

#[test]
fn the_demo_shows_the_incident_and_its_cure() {
    let output = run(&["demo"]).success().stdout;
    let cells = |stage: &str, pod: &str| {
        let row =
            output.lines().find(|line| line.starts_with(stage) && line.contains(pod)).unwrap();
        (row.matches("REFUSED").count(), row.contains("warning"))
    };
    assert_eq!(
        [
            cells("healthy", "CNI"),
            cells("healthy", "tenant"),
            cells("mended", "CNI"),
            cells("mended", "tenant")
        ],
        [(0, false); 4]
    );
    assert_eq!([cells("broken", "CNI"), cells("broken", "tenant")], [(1, true), (2, false)]);
    assert_has(
        &flowed(&output),
        &["different key. Next", "doctor", "rescue --broken", "repair NAME"],
    );
    assert!(
        output.lines().count() <= 24 && output.lines().all(|line| line.len() <= 120),
        "{output}"
    );
}

#[test]
#[ignore = "needs `script` from util-linux: run `make test`"]
fn a_terminal_gets_colour_unless_no_color_is_set_and_a_pipe_gets_none() {
    let webhook = crate::support::webhook::Webhook::start();
    let guard = guard::Setup::before(&webhook).start();
    let line = format!("{} status --admin http://{}", guard::BINARY, guard.admin.address);
    let on_a_terminal = |no_color: &str| {
        let mut script = std::process::Command::new("script");
        script.args(["--quiet", "--command", &line, "/dev/null"]).env_remove("CLICOLOR");
        guard::Output::of(script.env("TERM", "xterm").env("NO_COLOR", no_color)).success().stdout
    };
    let printed = [on_a_terminal(""), on_a_terminal("1"), guard.status_text()];
    assert_eq!(printed.each_ref().map(|text| text.contains("\x1b[32m√")), [true, false, false]);
    assert!(
        printed[1..].iter().all(|text| text.contains("√ Blocked now") && !text.contains('\x1b'))
    );
}

#[test]
#[ignore = "needs curl: run `make test`"]
fn the_kept_demos_curl_lines_work_and_it_cleans_up() {
    let folder = Folder::new();
    let mut demo = Process::spawn(
        guard::command().args(["demo", "--keep"]).env("TMPDIR", folder.root()),
        folder.path("log"),
    );
    let log = wait_for("it prints its lines", || {
        Some(demo.log()).filter(|log| log.contains("status --admin"))
    });
    let curl = |line: &str| {
        String::from_utf8(
            std::process::Command::new("sh")
                .args(["-c", line])
                .env("no_proxy", "*")
                .output()
                .unwrap()
                .stdout,
        )
        .unwrap()
    };
    let answers: Vec<_> = log.lines().filter(|line| line.starts_with("curl")).map(curl).collect();
    for (answer, expected) in answers.iter().zip([
        "\"allowed\":true",
        "ServiceUnavailable",
        "webhook_guard_requests_total",
    ]) {
        assert_has(answer, &[expected]);
    }
    demo.signal("INT");
    assert!(wait_for("it exits", || demo.child.try_wait().unwrap()).success());
    assert_eq!((answers.len(), std::fs::read_dir(folder.root()).unwrap().count()), (3, 1));
}

#[test]
fn explain_says_which_rule_and_its_exit_code_says_whether() {
    let explain = |input: &[u8]| run_with_input(&["explain", "-"], input);
    assert_has(
        &explain(review::critical().as_bytes()).success().stdout,
        &["critical", "core/system-namespaces"],
    );
    assert_has(
        &explain(review::pod("kube-flannel", "p").as_bytes()).stdout,
        &["ordinary", "flannel/namespaces", "is found"],
    );
    let ordinary = explain(
        review::review(
            "eve\\u001b[2J\\n",
            "CREATE",
            "namespaces",
            "kube-system",
            "kube-system",
            "{}",
        )
        .as_bytes(),
    );
    assert!(
        ordinary.code == 1
            && ordinary.stdout.starts_with("ordinary")
            && ordinary.stdout.lines().count() == 1
            && !ordinary.stdout.contains('\u{1b}')
    );

    let from_windows = format!("\u{feff}{}", review::critical().replace(',', ",\r\n"));
    explain(from_windows.as_bytes()).success();
    explain(&from_windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).success();
    explain(b"{\"kind\":").failure(&["truncated"]);
    run(&["explain", "/nonexistent"]).failure(&["/nonexistent"]);
    run(&["explain"]).failure(&["--presets"]);
    assert_has(
        &run(&["explain", "--presets"]).success().stdout,
        &["core", "antrea", "calico", "cilium", "flannel", "ovn", "kube-node-lease"],
    );
}

#[test]
fn every_command_has_examples_and_completions() {
    let completions = run(&["completions", "bash"]).success().stdout;
    for command in
        ["demo", "serve", "explain", "check", "doctor", "rescue", "release", "render", "status"]
    {
        assert_has(
            &run(&[command, "--help"]).success().stdout,
            &["Examples:", &format!("webhook-guard {command}")],
        );
        assert_has(&completions, &[command]);
    }
}

#[test]
fn without_a_cluster_or_a_guard_commands_exit_2_and_show_no_credential() {
    let folder = Folder::new();
    let broken = folder.write("kubeconfig", "users:\n- user: {token: hunter2\nclusters: 7");
    for command in ["rescue", "release", "render"] {
        run(&[command, "x"]).failure(&["no cluster", "--kubeconfig"]);
        assert!(
            !run(&[command, "x", "--kubeconfig", &broken])
                .failure(&["kubeconfig"])
                .stderr
                .contains("hunter2")
        );
    }
    run(&["status", "--admin", "http://127.0.0.1:1"]).failure(&["127.0.0.1:1", "--admin"]);
}

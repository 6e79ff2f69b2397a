//! Runs a test again as the first process of new PID, mount and network namespaces.
//!
//! Nothing in there has a route out, and however the test ends, the kernel ends what it started.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Lab, repository, run};

/// Set inside the namespaces, to the name of the cgroup that holds the nodes.
const CGROUP: &str = "WEBHOOK_GUARD_E2E_CGROUP";

/// `body` is a closure in the test's own function, whose name it so carries.
pub fn scenario<F: FnOnce(&Lab)>(body: F) {
    let test = std::any::type_name::<F>().trim_end_matches("::{{closure}}");
    let test = test.split_once("::").unwrap().1;
    let short = test.trim_start_matches("nodes::").replace("::", "-");
    let folder = PathBuf::from(repository("target/e2e")).join(&short);
    match std::env::var(CGROUP) {
        Ok(cgroup) => {
            body(&Lab::start(folder.clone(), cgroup));
            std::fs::write(folder.join("passed"), "").unwrap();
        }
        Err(_) => supervise(test, &folder),
    }
}

fn supervise(test: &str, folder: &Path) {
    let machine = repository("tests/suite/nodes/machine.sh");
    run(&machine, &["check"]);
    let _ = std::fs::remove_dir_all(folder);
    std::fs::create_dir_all(folder).unwrap();
    let cgroup = format!("webhook-guard-e2e-{}-{}", fastrand::u32(..), std::process::id());
    run(&machine, &["create", &cgroup]);

    let log = std::fs::File::create(folder.join("test.log")).unwrap();
    let ended = Command::new("setpriv")
        .args(["--pdeathsig", "KILL", "unshare", "--pid", "--mount", "--net"])
        .args(["--mount-proc", "--kill-child"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", test, "--ignored", "--nocapture"])
        // No proxy and no kubeconfig of the user's may leak in.
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .envs(std::env::var_os("GOGC").map(|it| ("GOGC", it)))
        .env("HOME", folder)
        .env("KUBECONFIG", folder.join("admin.kubeconfig"))
        .env(CGROUP, &cgroup)
        .stdout(log.try_clone().unwrap())
        .stderr(log)
        .status();

    let nodes = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path().join("disk"));
    for bulky in nodes.chain(["etcd", "images", ".kube"].map(|name| folder.join(name))) {
        let _ = std::fs::remove_dir_all(bulky);
    }
    run(&machine, &["remove", &cgroup]);
    print!("{}", std::fs::read_to_string(folder.join("test.log")).unwrap());
    let has_passed = ended.unwrap().success() && folder.join("passed").exists();
    assert!(has_passed, "the scenario failed; its logs are in {}", folder.display());
}

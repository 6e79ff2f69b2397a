//! A Kubernetes cluster with real kubelets, on a network that exists for one test.
//!
//! The test's own namespace is the switch, at 192.0.2.254. Node N is at 192.0.2.N, with its pods in
//! 10.244.N.0/24. The control plane shares the network of node 1.

mod api;
mod chart;
mod control_plane;
mod images;
mod node;
mod sandbox;
mod vendor;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

pub use self::api::pod;
pub use self::sandbox::scenario;
pub use self::vendor::{GMSA, Vendor};
pub use crate::shipping::repository;
use crate::shipping::run;
use crate::support::Process;
use crate::support::client::Client;
use crate::support::pki::Ca;

pub struct Lab {
    folder: PathBuf,
    cgroup: String,
    ca: Ca,
    client: Client,
    daemons: Mutex<BTreeMap<String, (Command, Process)>>,
    started: Instant,
}

pub const SWITCH: &str = "192.0.2.254";
const APISERVER: &str = "192.0.2.1:6443";
/// Past a hung guard, every write takes seconds. This only bounds how long a failing test takes.
const PATIENCE: Duration = Duration::from_secs(420);

impl Lab {
    /// With node 1 registered, and no CNI.
    fn start(folder: PathBuf, cgroup: String) -> Self {
        assert_eq!(std::process::id(), 1, "a lab changes the network, so it needs its sandbox");
        // For `ip netns`, which keeps its names there.
        run("mount", &["-t", "tmpfs", "run", "/run"]);
        ip("link set lo up");
        ip("link add switch type bridge");
        ip(&format!("address add {SWITCH}/24 dev switch"));
        ip("link set switch up");
        let ca = Ca::new("cluster-ca");
        let client = Client::tls(APISERVER.parse().unwrap(), &ca.pem());
        let lab =
            Self { folder, cgroup, ca, client, daemons: Mutex::default(), started: Instant::now() };
        lab.build_images();
        lab.wire(1);
        lab.start_control_plane();
        lab.power_on(1);
        lab.await_registered(1);
        lab.kubectl("label node node-1 node-role.kubernetes.io/control-plane=");
        lab
    }

    pub fn path(&self, name: &str) -> String {
        self.folder.join(name).to_str().unwrap().to_owned()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        std::fs::create_dir_all(self.folder.join(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    pub fn note(&self, text: &str) {
        println!("{:6.1}s {text}", self.started.elapsed().as_secs_f64());
    }

    #[track_caller]
    pub fn wait(&self, what: &str, holds: impl FnMut() -> bool) {
        assert!(self.holds_in_time(holds), "timed out waiting until {what}");
        self.note(what);
    }

    /// Waits until `read` gives a text that has all of `parts`.
    #[track_caller]
    pub fn await_text(&self, parts: &[&str], read: impl Fn() -> String) {
        let mut text = String::new();
        let was_seen = self.holds_in_time(|| {
            text = read();
            parts.iter().all(|part| text.contains(part))
        });
        assert!(was_seen, "timed out waiting for {parts:?} in:\n{text}");
        self.note(&format!("saw {parts:?}"));
    }

    fn holds_in_time(&self, mut holds: impl FnMut() -> bool) -> bool {
        let deadline = Instant::now() + PATIENCE;
        while !holds() {
            if Instant::now() >= deadline {
                return false;
            }
            self.revive_daemons();
            std::thread::sleep(Duration::from_millis(200));
        }
        true
    }

    /// Runs a program in a node's network.
    fn start_daemon(&self, name: &str, node: u8, program: &str, args: &[String]) {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/run/netns/node-{node}")).arg(program).args(args);
        let process = Process::spawn(&mut command, self.path(&format!("{name}.log")));
        self.daemons.lock().unwrap().insert(name.into(), (command, process));
    }

    fn stop_daemon(&self, name: &str) {
        self.daemons.lock().unwrap().remove(name).unwrap();
    }

    /// As a kubelet does for static pods: a scheduler that loses its lease exits, for one.
    fn revive_daemons(&self) {
        for (name, (command, process)) in self.daemons.lock().unwrap().iter_mut() {
            if let Some(status) = process.child.try_wait().unwrap() {
                assert!(!name.starts_with("node-"), "{name} ended: {}", process.log());
                self.note(&format!("starting {name} again, after {status}"));
                *process = Process::spawn(command, self.path(&format!("{name}.log")));
            }
        }
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for words in [
                "get nodes,pods --all-namespaces --output wide",
                "get events --all-namespaces --field-selector type=Warning",
                "--namespace kube-system logs --selector app.kubernetes.io/instance --prefix",
            ] {
                let mut kubectl = Command::new("kubectl");
                let _ = kubectl.args(words.split(' ')).arg("--request-timeout=10s").status();
            }
        }
    }
}

fn ip(words: &str) {
    run("ip", &words.split(' ').collect::<Vec<_>>());
}

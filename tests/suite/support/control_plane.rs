//! A real etcd and kube-apiserver on loopback, from `PATH`. Tests take turns on them, since a start
//! costs several seconds of CPU.

use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::client::Client;
use super::pki::{Ca, base64};
use super::replicas::Balancer;
use super::{Folder, Process, free_address, wait_until};

/// Users with tokens of their own, and no rights but those that a test grants.
const USERS: [&str; 3] = ["guard", "operator", "nobody"];

const FLAGS: [&str; 8] = [
    "--bind-address=127.0.0.1",
    "--advertise-address=127.0.0.1",
    "--endpoint-reconciler-type=none",
    // ClusterIPs are then loopback addresses, so a Service reaches a listener bound to its own.
    "--service-cluster-ip-range=127.77.0.0/16",
    "--service-account-issuer=https://kubernetes.default.svc",
    "--authorization-mode=Node,RBAC",
    // No controller-manager makes the accounts.
    "--disable-admission-plugins=ServiceAccount",
    "--enable-priority-and-fairness=false",
];

/// Those that no test is using.
static IDLE: Mutex<Vec<ControlPlane>> = Mutex::new(Vec::new());

pub struct ControlPlane {
    pub address: SocketAddr,
    pub ca: Ca,
    /// Ends the others when the tests exit, since nothing in [`IDLE`] is ever dropped.
    janitor: Option<Process>,
    pub apiserver: Option<Process>,
    etcd: Process,
    etcd_address: SocketAddr,
    folder: Folder,
    command: Vec<String>,
    /// The keys that the apiserver wrote as it started, and their revisions.
    baseline: Vec<(String, Value)>,
}

pub struct Sibling {
    pub client: Client,
    _process: Process,
    _etcd: Balancer,
}

impl ControlPlane {
    pub fn start(program: &str, more_flags: Vec<String>) -> Self {
        let (folder, ca, address) = (Folder::new(), Ca::new("cluster-ca"), free_address());
        let etcd_address = free_address();
        let [url, peer_url] = [etcd_address, free_address()].map(|at| format!("http://{at}"));
        let mut etcd = Command::new("etcd");
        etcd.args(["--data-dir", &folder.path("etcd"), "--unsafe-no-fsync"]);
        etcd.args(["--initial-cluster", &format!("default={peer_url}")]);
        etcd.args(["--listen-client-urls", &url, "--advertise-client-urls", &url]);
        etcd.args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url]);
        let etcd = Process::spawn(&mut etcd, folder.path("etcd.log"));

        let (serving, signing) = (ca.loopback(), rcgen::KeyPair::generate().unwrap());
        let tokens = USERS.map(|user| format!("{user},{user},{user}\n")).concat()
            + "admin,admin,admin,system:masters\n";
        let files = [
            ("tls-cert-file", serving.certificate),
            ("tls-private-key-file", serving.key),
            ("token-auth-file", tokens),
            ("service-account-key-file", signing.public_key_pem()),
            ("service-account-signing-key-file", signing.serialize_pem()),
        ];
        let mut command = vec![
            program.into(),
            format!("--etcd-servers={url}"),
            format!("--secure-port={}", address.port()),
        ];
        command.extend(files.map(|(flag, text)| format!("--{flag}={}", folder.write(flag, text))));
        command.extend(FLAGS.map(String::from).into_iter().chain(more_flags));
        let (janitor, apiserver, baseline) = Default::default();
        let mut plane =
            Self { address, ca, janitor, apiserver, etcd, etcd_address, folder, command, baseline };
        plane.resume();
        plane
    }

    /// One with these flags that holds nothing of an earlier test's, and whether there was such a test.
    pub fn borrow(more_flags: &[&str]) -> (Self, bool) {
        let has_flags = |plane: &Self| {
            let its_own = plane.command.rsplit(|flag| flag == FLAGS[FLAGS.len() - 1]).next();
            its_own.is_some_and(|flags| flags == more_flags)
        };
        let take = || {
            let mut idle = IDLE.lock().unwrap();
            idle.iter().rposition(has_flags).map(|index| idle.remove(index))
        };
        let is_reusable = |plane: &Self| !plane.has_admission_policies() && plane.wipe();
        if let Some(plane) = std::iter::from_fn(take).find(is_reusable) {
            return (plane, true);
        }
        let more_flags = more_flags.iter().map(ToString::to_string).collect();
        let mut plane = Self::start("kube-apiserver", more_flags);
        wait_until("the apiserver has written its own objects", || {
            plane.baseline = plane.keys();
            let has = |end: &str| plane.baseline.iter().any(|(key, _)| key.ends_with(end));
            has("/default/kubernetes")
                && has("/kube-apiserver-legacy-service-account-token-tracking")
                && has("/kube-public")
        });
        let pids =
            [&plane.etcd, plane.apiserver.as_ref().unwrap()].map(|it| it.child.id().to_string());
        let mut janitor = Command::new("sh");
        janitor.args([
            "-c",
            r#"read -r _; kill -KILL "$1" "$2"; rm -rf "$0""#,
            &plane.folder.path(""),
        ]);
        plane.janitor = Some(Process::spawn(janitor.args(pids).stdin(Stdio::piped()), "/dev/null"));
        (plane, false)
    }

    /// Keeps it for the next test, if it came from [`Self::borrow`] and was never stopped.
    pub fn give_back(self) {
        if self.janitor.is_some() && !std::thread::panicking() {
            let mut idle = IDLE.lock().unwrap();
            idle.push(self);
            // Even an idle one costs CPU.
            if idle.len() > 3 {
                idle.remove(0);
            }
        }
    }

    pub fn stop(&mut self) {
        (self.janitor, self.apiserver) = (None, None);
    }

    pub fn resume(&mut self) {
        let mut command = Command::new(&self.command[0]);
        self.apiserver = Some(Process::spawn(
            command.args(&self.command[1..]),
            self.folder.path("apiserver.log"),
        ));
        let client = Client::tls(self.address, &self.ca.pem());
        let namespaces = ["kube-system", "kube-node-lease", "default"]
            .map(|name| format!("/api/v1/namespaces/{name}"));
        for path in ["/readyz".into()].into_iter().chain(namespaces) {
            wait_until("the apiserver is ready", || {
                client
                    .send("GET", &path, &[("authorization", "Bearer admin")], "")
                    .is_ok_and(|reply| reply.is_ok())
            });
        }
    }

    /// Another apiserver on the same etcd and port, at 127.0.0.2. It hears from etcd `lag` late.
    pub fn sibling(&self, flags: &[&str], lag: Duration) -> Sibling {
        // None at first: it makes hundreds of calls in a row as it starts.
        let current = Arc::<Mutex<Duration>>::default();
        let etcd = Balancer::lagging(free_address(), [self.etcd_address], Some(current.clone()));
        let mut command = Command::new(&self.command[0]);
        command.arg(format!("--etcd-servers=http://{}", etcd.address));
        command.args(&self.command[2..]).arg("--bind-address=127.0.0.2").args(flags);
        let process = Process::spawn(&mut command, self.folder.path("sibling.log"));
        let client = Client::tls(([127, 0, 0, 2], self.address.port()).into(), &self.ca.pem());
        wait_until("the second apiserver is ready", || {
            client
                .send("GET", "/readyz", &[("authorization", "Bearer admin")], "")
                .is_ok_and(|it| it.is_ok())
        });
        *current.lock().unwrap() = lag;
        Sibling { client, _process: process, _etcd: etcd }
    }

    pub fn etcd(&self, call: &str, request: Value) -> Value {
        Client::plain(self.etcd_address)
            .post(&format!("/v3/kv/{call}"), request.to_string())
            .ok()
            .json()
    }

    /// Deletes what tests made, straight from etcd, where no webhook or finalizer can object. False
    /// where a test changed one of the apiserver's own objects.
    pub fn wipe(&self) -> bool {
        let keys = self.keys();
        for (key, _) in keys.iter().filter(|key| !self.baseline.contains(key)) {
            self.etcd("deleterange", json!({"key": base64(key)}));
        }
        self.baseline.iter().all(|key| keys.contains(key))
    }

    /// The apiserver reloads its policies on a timer, so one stays in force after it is deleted.
    fn has_admission_policies(&self) -> bool {
        self.keys().iter().any(|(key, _)| key.contains("admissionpolicies/"))
    }

    /// Less those that the apiserver keeps rewriting.
    fn keys(&self) -> Vec<(String, Value)> {
        let range = json!({"key": base64("/registry/"), "range_end": base64("/registry0"), "keys_only": true});
        let key = |pair: &Value| {
            let key = BASE64_STANDARD.decode(pair["key"].as_str().unwrap()).unwrap();
            (String::from_utf8(key).unwrap(), pair["mod_revision"].clone())
        };
        let is_its_own = |key: &str| {
            ["/leases/kube-system/apiserver-", "/masterleases/", "/ranges/", "/flowschemas/"]
                .iter()
                .any(|it| key.contains(it))
        };
        let all = self.etcd("range", range);
        all["kvs"].as_array().unwrap().iter().map(key).filter(|(key, _)| !is_its_own(key)).collect()
    }
}

//! etcd, the apiserver and the controllers, with kubeadm's identities and leader elections.

use serde_json::json;

use super::{APISERVER, Lab, repository, run};
use crate::support::pki::base64;

/// Each one's token, which also names its kubeconfig; its user; and its group.
const USERS: [(&str, &str, &str); 5] = [
    ("admin", "admin", "system:masters"),
    ("joiner", "system:bootstrap:joiner", "system:bootstrappers"),
    ("kube-controller-manager", "system:kube-controller-manager", "control-plane"),
    ("kube-scheduler", "system:kube-scheduler", "control-plane"),
    ("kube-proxy", "system:kube-proxy", "proxies"),
];

const ELECTED: [&str; 2] = ["kube-controller-manager", "kube-scheduler"];

impl Lab {
    pub(super) fn start_control_plane(&self) {
        self.write_credentials();
        let etcd = [format!("--data-dir={}", self.path("etcd")), "--unsafe-no-fsync".into()];
        self.start_daemon("etcd", 1, "etcd", &etcd);
        self.start_apiserver();
        self.start_controllers();
        self.apply(&repository("tests/suite/nodes/manifests/bootstrap.yaml"), None);
        for namespace in ["kube-system", "shop", "gmsa"] {
            let account = format!("/api/v1/namespaces/{namespace}/serviceaccounts/default");
            self.wait(&format!("{namespace} takes pods"), || !self.get(&account).is_null());
        }
    }

    /// Who holds each election. A leader that loses its lease exits, and comes back under another name.
    pub fn leaders(&self) -> [serde_json::Value; 2] {
        self.leases().map(|lease| lease["holderIdentity"].clone())
    }

    /// Gives this cluster the CPU ahead of other tests' clusters. A frozen webhook leaves a leader
    /// only a second to spare, and a busy machine would use that up.
    pub fn take_cpu_priority(&self) {
        let machine = repository("tests/suite/nodes/machine.sh");
        for name in ELECTED.into_iter().chain(["etcd", "kube-apiserver"]) {
            let pid = self.daemons.lock().unwrap()[name].1.child.id().to_string();
            run(&machine, &["join", &pid, &self.cgroup, name]);
        }
        run(&machine, &["prioritize", &self.cgroup]);
    }

    /// Waits until each lease has been renewed for longer than it lasts.
    pub fn await_renewals(&self, when: &str) {
        let renewed = || {
            self.leases().map(|lease| {
                lease["renewTime"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap()
            })
        };
        let start = renewed();
        self.wait(&format!("the leases have been renewed for 30s {when}"), || {
            renewed()
                .iter()
                .zip(start)
                .all(|(now, start)| now.duration_since(start).as_secs() >= 30)
        });
    }

    fn leases(&self) -> [serde_json::Value; 2] {
        let leases = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
        ELECTED.map(|name| self.get(&format!("{leases}/{name}"))["spec"].take())
    }

    /// Kills the apiserver and the controllers, and waits until new ones are in charge.
    pub fn restart_control_plane(&self) {
        let before = self.leaders();
        ELECTED.into_iter().chain(["kube-apiserver"]).for_each(|name| self.stop_daemon(name));
        self.start_apiserver();
        self.start_controllers();
        for (at, name) in ELECTED.into_iter().enumerate() {
            self.wait(&format!("a new {name} leads"), || {
                let now = &self.leaders()[at];
                now.is_string() && *now != before[at]
            });
        }
    }

    fn write_credentials(&self) {
        let serving = self.ca.issue(&["192.0.2.1", "10.96.0.1", "127.0.0.1"]);
        let (client, signing) = (self.ca.client("apiserver"), rcgen::KeyPair::generate().unwrap());
        let tokens = USERS.map(|(token, user, group)| format!("{token},{user},{user},{group}\n"));
        for (name, contents) in [
            ("ca.crt", self.ca.pem()),
            ("ca.key", self.ca.0.key_pem.clone()),
            ("serving.crt", serving.certificate),
            ("serving.key", serving.key),
            ("client.crt", client.certificate),
            ("client.key", client.key),
            ("accounts.pub", signing.public_key_pem()),
            ("accounts.key", signing.serialize_pem()),
            ("tokens.csv", tokens.concat()),
        ] {
            self.write(name, contents);
        }
        for (token, ..) in USERS {
            let cluster = json!({"server": format!("https://{APISERVER}"), "certificate-authority-data": base64(self.ca.pem())});
            let config = json!({
                "apiVersion": "v1", "kind": "Config", "current-context": "lab",
                "clusters": [{"name": "lab", "cluster": cluster}],
                "users": [{"name": token, "user": {"token": token}}],
                "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": token}}],
            });
            self.write(&format!("{token}.kubeconfig"), config.to_string());
        }
    }

    fn start_apiserver(&self) {
        let flags = self.flags(&[
            "--advertise-address=192.0.2.1",
            "--etcd-servers=http://127.0.0.1:2379",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--allow-privileged",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--token-auth-file=@tokens.csv",
            "--client-ca-file=@ca.crt",
            "--tls-cert-file=@serving.crt",
            "--tls-private-key-file=@serving.key",
            "--kubelet-client-certificate=@client.crt",
            "--kubelet-client-key=@client.key",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=@accounts.pub",
            "--service-account-signing-key-file=@accounts.key",
        ]);
        self.start_daemon("kube-apiserver", 1, "kube-apiserver", &flags);
        self.wait("the apiserver is ready", || {
            self.send("GET", "/readyz", "").is_ok_and(|reply| reply.is_ok())
        });
    }

    fn start_controllers(&self) {
        let manager = [
            "--use-service-account-credentials",
            "--root-ca-file=@ca.crt",
            "--cluster-signing-cert-file=@ca.crt",
            "--cluster-signing-key-file=@ca.key",
            "--flex-volume-plugin-dir=@flex",
        ];
        for (name, own) in ELECTED.into_iter().zip([&manager[..], &[]]) {
            let kubeconfig = format!("--kubeconfig=@{name}.kubeconfig");
            let flags = self.flags(&[own, &[&kubeconfig, "--secure-port=0"]].concat());
            self.start_daemon(name, 1, name, &flags);
        }
    }

    /// `@` stands for the lab's folder.
    pub(super) fn flags(&self, flags: &[&str]) -> Vec<String> {
        flags.iter().map(|flag| flag.replace('@', &self.path(""))).collect()
    }
}

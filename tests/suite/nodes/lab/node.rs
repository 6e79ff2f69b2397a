//! Nodes: their wiring, their power, and what they run.

use serde_json::json;

use super::{Lab, ip, repository, run};

const NODES: std::ops::RangeInclusive<u8> = 1..=4;

impl Lab {
    /// Starts a new machine, which asks for its certificate and registers as any kubelet does.
    pub fn join(&self, node: u8) {
        self.wire(node);
        self.power_on(node);
        self.await_registered(node);
    }

    pub(super) fn wire(&self, node: u8) {
        assert!(NODES.contains(&node));
        let name = format!("node-{node}");
        ip(&format!("netns add {name}"));
        ip(&format!("link add {name} up master switch type veth peer eth0 netns {name}"));
        ip(&format!("route add 10.244.{node}.0/24 via 192.0.2.{node}"));
        let inside = |words: &str| ip(&format!("-netns {name} {words}"));
        inside("link set lo up");
        inside("link set eth0 up");
        inside(&format!("address add 192.0.2.{node}/24 dev eth0"));
        // kube-proxy rewrites only packets that have some route.
        inside("route add 10.96.0.0/24 dev eth0");
        for other in NODES.filter(|other| *other != node) {
            inside(&format!("route add 10.244.{other}.0/24 via 192.0.2.{other}"));
        }
        self.in_network(node, &["sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward"]);
    }

    pub fn power_on(&self, node: u8) {
        let name = format!("node-{node}");
        let open_files: u64 = run("sh", &["-c", "ulimit -Hn"]).trim().parse().unwrap();
        let config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": self.path("ca.crt")}},
            "rotateCertificates": true,
            "staticPodPath": "/etc/kubernetes/manifests",
            "fileCheckFrequency": "2s",
            "resolvConf": "",
            // The rest keeps a kubelet from changing, or minding, the machine that it shares.
            "protectKernelDefaults": true,
            "volumePluginDir": "/var/lib/flex",
            "failSwapOn": false,
            "failCgroupV1": false,
            "cgroupsPerQOS": false,
            "enforceNodeAllocatable": [],
            "oomScoreAdj": 0,
            "maxOpenFiles": open_files,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "1Mi"},
        });
        self.write(&format!("{name}/kubelet.json"), config.to_string());
        let args = [self.path(&name), name.clone(), format!("192.0.2.{node}"), self.cgroup.clone()];
        self.start_daemon(&name, node, &repository("tests/suite/nodes/node.sh"), &args);
        let proxy = self.flags(&[
            "--kubeconfig=@kube-proxy.kubeconfig",
            &format!("--hostname-override={name}"),
            &format!("--bind-address=192.0.2.{node}"),
            "--cluster-cidr=10.244.0.0/16",
            // Each of these would otherwise change a setting of the machine's.
            "--oom-score-adj=0",
            "--conntrack-max-per-core=0",
            "--conntrack-tcp-timeout-established=0",
            "--conntrack-tcp-timeout-close-wait=0",
        ]);
        self.start_daemon(&format!("kube-proxy-{node}"), node, "kube-proxy", &proxy);
    }

    pub fn power_off(&self, node: u8) {
        self.stop_daemon(&format!("node-{node}"));
        self.stop_service_routing(node);
    }

    /// Cuts its power for good. What is sent to its pods then gets no answer, or else is refused.
    pub fn lose(&self, node: u8, hangs: bool) {
        self.power_off(node);
        let fate: &[&str] =
            if hangs { &["DROP"] } else { &["REJECT", "--reject-with", "tcp-reset"] };
        for chain in ["INPUT", "FORWARD"] {
            self.in_network(
                node,
                &[&["iptables", "--insert", chain, "--protocol", "tcp", "--jump"], fate].concat(),
            );
        }
        self.forget(node);
    }

    /// Leaves node 1 with the control plane and its Service routing, and no kubelet.
    pub fn retire_first_kubelet(&self) {
        self.stop_daemon("node-1");
        self.forget(1);
    }

    /// As the cloud's controller does for a machine that is gone.
    fn forget(&self, node: u8) {
        let controller = "--as system:serviceaccount:kube-system:node-controller";
        self.kubectl(&format!("delete node node-{node} --wait=false {controller}"));
    }

    pub fn stop_service_routing(&self, node: u8) {
        self.stop_daemon(&format!("kube-proxy-{node}"));
        self.in_network(node, &["iptables", "--table", "nat", "--flush"]);
        self.in_network(node, &["conntrack", "--flush"]);
    }

    pub(super) fn await_registered(&self, node: u8) {
        self.wait(&format!("node-{node} is registered"), || !self.readiness(node).is_null());
    }

    /// The node's Ready condition.
    pub fn readiness(&self, node: u8) -> serde_json::Value {
        let node = self.get(&format!("/api/v1/nodes/node-{node}"));
        let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
        conditions.find(|condition| condition["type"] == "Ready").cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn await_ready(&self, node: u8) {
        self.wait(&format!("node-{node} is Ready"), || self.readiness(node)["status"] == "True");
    }

    /// A controller removes the `not-ready` taint some time after the node is Ready.
    #[track_caller]
    pub fn await_schedulable(&self, node: u8) {
        self.await_ready(node);
        self.wait(&format!("node-{node} has no taint"), || {
            let spec = &self.get(&format!("/api/v1/nodes/node-{node}"))["spec"];
            spec.is_object() && spec["taints"].is_null()
        });
    }

    pub fn install_cni(&self) {
        self.apply(&repository("tests/suite/nodes/manifests/cni.yaml"), Some("kube-system"));
        self.await_ready(1);
    }

    /// The IDs of the guards' processes. The lab's /proc shows none but its own.
    pub fn guard_processes(&self) -> Vec<String> {
        let all = std::fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap());
        let guards = all.filter(|entry| {
            let command = std::fs::read(entry.path().join("cmdline")).unwrap_or_default();
            command.starts_with(b"webhook-guard\0serve\0")
        });
        guards.map(|entry| entry.file_name().into_string().unwrap()).collect()
    }

    fn in_network(&self, node: u8, command: &[&str]) {
        run("nsenter", &[&[&*format!("--net=/run/netns/node-{node}")], command].concat());
    }
}

//! The real kopf, as an owner that is itself the webhook.

use std::process::Command;

use serde_json::json;

use super::apiserver::Cluster;
use super::pki::Ca;
use super::{Folder, Process, free_address};

pub struct Kopf {
    command: Command,
    folder: Folder,
}

impl Kopf {
    pub const NAME: &str = "kopf.example.com";

    pub fn new(cluster: &Cluster) -> Self {
        let (folder, ca) = (Folder::new(), Ca::new("kopf"));
        let issued = ca.loopback();
        let files = [
            ("tls.crt", issued.certificate),
            ("tls.key", issued.key),
            ("ca.crt", ca.pem()),
            ("cluster.crt", cluster.ca.pem()),
        ];
        files.iter().for_each(|(name, pem)| drop(folder.write(name, pem)));
        let operator = folder.write("kopf_operator.py", include_str!("kopf_operator.py"));
        let mut command = Command::new("kopf");
        command
            .args(["run", "--standalone", "--all-namespaces", &operator])
            .current_dir(folder.root());
        command.env("APISERVER", format!("https://{}", cluster.address));
        command.env("PORT", free_address().port().to_string());
        Self { command, folder }
    }

    /// It then puts a CA in its configurations that did not sign its certificate.
    pub fn with_a_wrong_ca(self) -> Self {
        self.folder.write("ca.crt", Ca::new("another").pem());
        self
    }

    /// kopf rewrites its configurations for each new CRD, however unrelated.
    pub fn provoke(cluster: &Cluster) {
        let group = format!("g{}.example.com", fastrand::u32(..));
        let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
        let spec = json!({"group": group, "scope": "Cluster", "names": {"plural": "things", "kind": "Thing"}, "versions": [version]});
        let crd = json!({"metadata": {"name": format!("things.{group}")}, "spec": spec});
        cluster.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &crd);
    }

    pub fn log(&self) -> String {
        self.folder.read("kopf.log")
    }

    /// It is killed when that is dropped.
    pub fn run(&mut self) -> Process {
        Process::spawn(&mut self.command, self.folder.path("kopf.log"))
    }
}

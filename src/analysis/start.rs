//! The writes that it takes to start a pod, a node or the control plane.

use super::requests::{self, Request};
use crate::admission::Operation::{self, Create, Update};
use crate::model::Snapshot;
use crate::model::objects::Pod;
use crate::model::selector::Labels;

#[derive(Clone)]
pub struct Write {
    pub request: Request,
    pub labels: Labels,
    /// Its user and labels are only an example.
    pub is_guess: bool,
}

/// The name of the node in sample requests.
pub const NODE: &str = "webhook-guard-dry-run";
const LEASES: &str = "leases.coordination.k8s.io";

impl Write {
    fn new(user: &str, operation: Operation, resource: &str, namespace: &str) -> Self {
        Request::new(user, operation, resource, namespace).into()
    }

    fn by_kubelet(operation: Operation, resource: &str, namespace: &str) -> Self {
        Self::new(&format!("system:node:{NODE}"), operation, resource, namespace)
    }

    /// The creation of a pod by the controller of this kind of workload.
    pub fn pod_creation(kind: &str, namespace: &str, labels: &Labels) -> Self {
        let controller = controller(match kind {
            "DaemonSet" => "daemon-set-controller",
            "StatefulSet" => "statefulset-controller",
            _ => "replicaset-controller",
        });
        Self { labels: labels.clone(), ..Self::new(&controller, Create, "pods", namespace) }
    }

    /// The creation of a ConfigMap, a Secret or an account, by a user who may make one anywhere.
    pub fn creation(resource: &str, namespace: &str) -> Self {
        let user = match resource {
            "configmaps" => controller("root-ca-cert-publisher"),
            _ => "system:kube-controller-manager".into(),
        };
        Self { is_guess: true, ..Self::new(&user, Create, resource, namespace) }
    }

    pub fn guessed(self) -> Self {
        Self { is_guess: true, ..self }
    }

    /// Without this, a Service never leads to a new pod.
    pub fn endpoints(namespace: &str) -> Self {
        let user = controller("endpointslice-controller");
        Self {
            is_guess: true,
            ..Self::new(&user, Update, "endpointslices.discovery.k8s.io", namespace)
        }
    }
}

impl From<Request> for Write {
    fn from(request: Request) -> Self {
        Self { request, labels: Labels::new(), is_guess: false }
    }
}

/// What this kind's controller adds to a template's labels, with made-up values.
pub fn controller_labels(kind: &str) -> impl Iterator<Item = (String, String)> + use<> {
    let keys: &[&str] = match kind {
        "Deployment" => &["pod-template-hash"],
        "DaemonSet" => &["controller-revision-hash", "pod-template-generation"],
        "StatefulSet" => &[
            "controller-revision-hash",
            "statefulset.kubernetes.io/pod-name",
            "apps.kubernetes.io/pod-index",
        ],
        _ => &[],
    };
    keys.iter().map(|key| ((*key).to_owned(), "0".into()))
}

/// The writes for a pod, from its creation until it is Ready.
pub fn pod(kind: &str, namespace: &str, pod: &Pod) -> Vec<Write> {
    let mut labels = pod.metadata.labels.clone();
    labels
        .extend(controller_labels(kind).filter(|(key, _)| !pod.metadata.labels.contains_key(key)));
    let labels = &labels;
    let mut writes = vec![
        Write::pod_creation(kind, namespace, labels),
        // A Binding has none of its pod's labels.
        Write::new("system:kube-scheduler", Create, "pods/binding", namespace),
    ];
    let has_token = pod.spec.automount_service_account_token != Some(false);
    writes.extend(has_token.then(|| Write::by_kubelet(Create, "serviceaccounts/token", namespace)));
    writes.push(Write {
        labels: labels.clone(),
        ..Write::by_kubelet(Update, "pods/status", namespace)
    });
    writes
}

/// As [`pod`], with what most webhooks read before they serve, or make for themselves.
pub fn any_webhook(namespace: &str, template: &Pod) -> Vec<Write> {
    let made = ["configmaps", "secrets"].map(|resource| Write::creation(resource, namespace));
    pod("Deployment", namespace, template)
        .into_iter()
        .chain(made)
        .chain([Write::endpoints(namespace)])
        .collect()
}

pub fn node(snapshot: &Snapshot) -> Vec<Write> {
    let csr = "certificatesigningrequests.certificates.k8s.io";
    let approver = controller("certificate-controller");
    let own = [
        Write::by_kubelet(Create, "nodes", ""),
        Write::by_kubelet(Create, LEASES, "kube-node-lease"),
        Write::by_kubelet(Update, LEASES, "kube-node-lease"),
        Write::by_kubelet(Update, "nodes/status", ""),
        // It lifts the taint that every new node has.
        Write::new(&controller("node-controller"), Update, "nodes", ""),
        Write::new("system:bootstrap:token", Create, csr, ""),
        Write::new(&approver, Create, "subjectaccessreviews.authorization.k8s.io", ""),
        Write::new(&approver, Update, &format!("{csr}/approval"), ""),
        Write::new(&approver, Update, &format!("{csr}/status"), ""),
    ];
    own.into_iter().chain(requests::of_platforms(snapshot).into_iter().map(Write::from)).collect()
}

pub fn elections() -> Vec<Write> {
    let users = ["system:kube-controller-manager", "system:kube-scheduler"];
    users.map(|user| Write::new(user, Update, LEASES, "kube-system")).into()
}

fn controller(account: &str) -> String {
    format!("system:serviceaccount:kube-system:{account}")
}

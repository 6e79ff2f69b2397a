//! A webhook of several pods behind a Service in `shop`, with a balancer in kube-proxy's place.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::Instant;
use tokio_util::io::ReaderStream;

use super::apiserver::Cluster;
use super::pki::Ca;
use super::webhook::Webhook;
use super::{RUNTIME, free_address, wait_until};

pub struct Replicas {
    /// Pod `i` is named `NAME-i`.
    pub pods: Vec<Webhook>,
    name: String,
    balancer: Balancer,
}

/// Gives each new connection to the next address.
pub struct Balancer {
    pub address: SocketAddr,
    pods: Arc<Mutex<Vec<SocketAddr>>>,
    task: JoinHandle<()>,
}

impl Replicas {
    pub fn start(cluster: &Cluster, name: &str, count: usize) -> Self {
        let (pods, port) =
            (sharing_a_ca(&format!("{name}.shop.svc"), count), free_address().port());
        let service = json!({"metadata": {"name": name}, "spec": {"ports": [{"port": port}]}});
        let service = cluster.create("/api/v1/namespaces/shop/services", &service);
        let cluster_ip = service["spec"]["clusterIP"].as_str().unwrap().parse().unwrap();
        let balancer =
            Balancer::start(SocketAddr::new(cluster_ip, port), pods.iter().map(|pod| pod.address));
        let replicas = Self { pods, name: name.into(), balancer };
        (0..count).for_each(|at| replicas.set_ready(cluster, at, true));
        wait_until("the endpoints are listed", || {
            let slices = cluster.get("/apis/discovery.k8s.io/v1/namespaces/shop/endpointslices");
            slices.text().contains(&format!("\"{name}-{}\"", count - 1))
        });
        replicas
    }

    /// In its EndpointSlice only.
    pub fn set_ready(&self, cluster: &Cluster, at: usize, is_ready: bool) {
        let name = &self.name;
        let target = json!({"kind": "Pod", "namespace": "shop", "name": format!("{name}-{at}")});
        let slice = json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": {"name": target["name"], "namespace": "shop", "labels": {"kubernetes.io/service-name": name}},
            "endpoints": [{"addresses": ["127.0.0.1"], "conditions": {"ready": is_ready}, "targetRef": target}],
            "ports": [{"name": "", "port": self.pods[at].address.port(), "protocol": "TCP"}],
        });
        cluster.put_in_etcd(&format!("/registry/endpointslices/shop/{name}-{at}"), &slice);
    }

    pub fn client_config(&self, path: &str) -> Value {
        let port = self.balancer.address.port();
        let service = json!({"namespace": "shop", "name": self.name, "port": port, "path": path});
        json!({"service": service, "caBundle": self.pods[0].ca.base64()})
    }
}

pub fn sharing_a_ca(server_name: &str, count: usize) -> Vec<Webhook> {
    let ca = Ca::new("webhook-ca");
    let pod = |_| {
        let mut pod = Webhook::at(free_address(), &[server_name]);
        pod.ca = ca.clone();
        pod.cure();
        pod
    };
    (0..count).map(pod).collect()
}

impl Balancer {
    pub fn start(address: SocketAddr, pods: impl IntoIterator<Item = SocketAddr>) -> Self {
        Self::lagging(address, pods, None)
    }

    /// Whatever comes back arrives as much later as `lag` says at that moment.
    pub fn lagging(
        address: SocketAddr,
        pods: impl IntoIterator<Item = SocketAddr>,
        lag: Option<Arc<Mutex<Duration>>>,
    ) -> Self {
        let pods = Arc::new(Mutex::new(Vec::from_iter(pods)));
        let shared = pods.clone();
        let listener = RUNTIME.block_on(TcpListener::bind(address)).unwrap();
        let task = RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let Ok((mut near, _)) = listener.accept().await else { continue };
                let pod = shared.lock().unwrap()[0];
                shared.lock().unwrap().rotate_left(1);
                while connections.try_join_next().is_some() {}
                let lag = lag.clone();
                connections.spawn(async move {
                    let mut far = TcpStream::connect(pod).await?;
                    near.set_nodelay(true).and(far.set_nodelay(true))?;
                    let Some(lag) = lag else {
                        return tokio::io::copy_bidirectional(&mut near, &mut far).await.map(drop);
                    };
                    let ((mut asked, mut to_near), (answered, mut to_far)) =
                        (near.split(), far.split());
                    let (sender, mut late) = tokio::sync::mpsc::unbounded_channel();
                    let reading = ReaderStream::new(answered).for_each(|chunk| {
                        let _ = sender.send((Instant::now() + *lag.lock().unwrap(), chunk));
                        std::future::ready(())
                    });
                    let writing = async {
                        while let Some((due, chunk)) = late.recv().await {
                            tokio::time::sleep_until(due).await;
                            to_near.write_all(&chunk?).await?;
                        }
                        Ok(())
                    };
                    tokio::select! {
                        () = reading => Ok(()),
                        ended = writing => ended,
                        ended = tokio::io::copy(&mut asked, &mut to_far) => ended.map(drop),
                    }
                });
            }
        });
        Self { address, pods, task }
    }

    /// Connections that are open stay where they are.
    pub fn send_to(&self, address: SocketAddr) {
        *self.pods.lock().unwrap() = vec![address];
    }
}

impl Drop for Balancer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

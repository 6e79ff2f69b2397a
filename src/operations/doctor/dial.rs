//! Handshakes with what the apiserver calls, directly or through a port-forward. No request is sent.
//!
//! A failed dial says something about a webhook only where this machine sees the network as the
//! apiserver does. [`interpret`] decides that.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::Options;
use crate::backend::{Failure, handshake};
use crate::k8s::snapshot::{Progress, Purpose, each};
use crate::k8s::{ApiError, api, within};
use crate::model::{CallTarget, ClientConfig, Dial, DialResult, Endpoint, Place, Snapshot};
use crate::text::excerpt;
use crate::trust::Assessment;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Via {
    /// Directly in the cluster or beside the apiserver; elsewhere, port-forwards first
    Auto,
    /// Directly, and believe every failure: this machine sees what the apiserver sees
    Direct,
    /// Only through port-forwards, so no URL is dialled
    PortForward,
    /// Dial nothing
    None,
}

/// Where doctor runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum DialOrigin {
    /// `--via direct`: the user says that this machine sees the network as the apiserver does.
    LikeApiserver,
    ApiserverHost,
    Pod,
    Outside,
}

pub struct Dialer {
    client: Client,
    via: Via,
    origin: DialOrigin,
    may_forward: bool,
    timeout: Duration,
}

/// What happened, before it is known what that proves.
#[derive(Debug)]
enum Attempt {
    Served(Assessment),
    /// It took the connection, then showed no certificate.
    Broke(String),
    /// It took the connection, then said nothing.
    Mute(String),
    /// No answer to a SYN.
    Dropped(String),
    Refused,
    /// No route, or no name.
    Silent(String),
    /// A limit of this machine's, or of this TLS library's.
    Unable(String),
}

/// Some systems give a process only 256 file descriptors.
pub const DIALS_AT_ONCE: usize = 200;
const KUBELET_ERROR_WAIT: Duration = Duration::from_millis(500);

impl Dialer {
    pub async fn new(client: &Client, options: &Options<'_>) -> Self {
        let Options { via, timeout, .. } = *options;
        let is_unattended = options.purpose == Purpose::Timer;
        let origin = if via == Via::Direct {
            DialOrigin::LikeApiserver
        } else {
            locate(client, is_unattended).await
        };
        Self { client: client.clone(), via, origin, may_forward: !is_unattended, timeout }
    }

    /// Whether a direct dial takes the apiserver's own path.
    pub fn shares_path(&self) -> bool {
        matches!(self.origin, DialOrigin::LikeApiserver | DialOrigin::ApiserverHost)
            && self.via != Via::PortForward
    }

    /// Dials these targets, each address only once.
    pub async fn dial_all(
        &self,
        snapshot: &mut Snapshot,
        targets: &[CallTarget],
        progress: Progress<'_>,
    ) {
        let dials = targets.iter().flat_map(|target| snapshot.dials_for(target)).collect();
        let dial = async |dial: &_| Some(self.dial(dial).await);
        snapshot.dials = each("dialling", dials, DIALS_AT_ONCE, progress, dial).await;
        snapshot.now = Timestamp::now();
    }

    async fn dial(&self, dial: &Dial) -> DialResult {
        let pod = match &dial.place {
            Place::Endpoint(Endpoint { address, pod: Some(pod) }) if self.may_forward => {
                Some((pod, address.port()))
            }
            _ => None,
        };
        let forwarded = async || match pod {
            Some(((namespace, name), port)) => {
                Some(self.forward(dial, namespace, name, port).await)
            }
            None => None,
        };
        let direct = async || interpret(dial, self.origin, self.connect(dial).await);
        match (self.via, self.origin, &dial.place) {
            (Via::None, ..) => DialResult::Unknown("--via none dials nothing".into()),
            (Via::Direct, ..) => direct().await,
            (Via::PortForward, ..) => forwarded().await.unwrap_or_else(|| {
                DialResult::Unknown("it is no pod, so it has no port-forward".into())
            }),
            (Via::Auto, DialOrigin::Outside, Place::ClusterIp(_)) => {
                DialResult::Unknown("a ClusterIP is not routed outside its cluster".into())
            }
            (Via::Auto, DialOrigin::Outside, _) => match forwarded().await {
                Some(DialResult::Unknown(why)) => or_both(direct().await, &why),
                Some(outcome) => outcome,
                None => direct().await,
            },
            (Via::Auto, ..) => match direct().await {
                DialResult::Unknown(why) => match forwarded().await {
                    Some(outcome) => or_both(outcome, &why),
                    None => DialResult::Unknown(why),
                },
                outcome => outcome,
            },
        }
    }

    async fn connect(&self, dial: &Dial) -> Attempt {
        let connecting = async {
            match &dial.place {
                Place::Host(host, port) => TcpStream::connect((host.as_str(), *port)).await,
                Place::ClusterIp(address) | Place::Endpoint(Endpoint { address, .. }) => {
                    TcpStream::connect(address).await
                }
            }
        };
        match timeout(self.timeout, connecting).await {
            Ok(Ok(stream)) => self.handshake(dial, stream).await,
            Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => Attempt::Refused,
            Ok(Err(error)) => match (error.kind(), error.raw_os_error()) {
                (ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable, _)
                | (ErrorKind::TimedOut | ErrorKind::ConnectionReset, _)
                // A name that does not resolve has no error number.
                | (_, None) => Attempt::Silent(error.to_string()),
                _ => Attempt::Unable(error.to_string()),
            },
            Err(_) => Attempt::Dropped(format!("no connection within {:?}", self.timeout)),
        }
    }

    async fn forward(&self, dial: &Dial, namespace: &str, pod: &str, port: u16) -> DialResult {
        let unable = |why: String| DialResult::Unknown(format!("no port-forward: {why}"));
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let ports = [port];
        let mut tunnel = match timeout(self.timeout, pods.portforward(pod, &ports)).await {
            Ok(Ok(tunnel)) => tunnel,
            Ok(Err(error)) => {
                return unable(match ApiError::from(error) {
                    ApiError::Forbidden(_) => {
                        "it is forbidden; grant `get` and `create` on pods/portforward".into()
                    }
                    other => other.quoted(),
                });
            }
            Err(_) => {
                return unable(format!(
                    "no answer within {:?}, from the kubelet or from a webhook on pods/portforward",
                    self.timeout
                ));
            }
        };
        let (Some(stream), Some(complaint)) = (tunnel.take_stream(port), tunnel.take_error(port))
        else {
            return unable("it has no stream".into());
        };
        let mut complaint = pin!(complaint.fuse());
        let mut attempt = tokio::select! {
            biased;
            Some(complaint) = &mut complaint => Err(complaint),
            attempt = self.handshake(dial, stream) => Ok(attempt),
        };
        // The kubelet may close the stream before it says that the fault was its own.
        if matches!(attempt, Ok(Attempt::Broke(_) | Attempt::Mute(_)))
            && let Ok(Some(complaint)) = timeout(KUBELET_ERROR_WAIT, complaint).await
        {
            attempt = Err(complaint);
        }
        tunnel.abort();
        match attempt {
            Ok(Attempt::Served(assessment)) => DialResult::Served(assessment),
            Ok(Attempt::Broke(why)) => DialResult::Down(format!("through a port-forward, {why}")),
            Ok(Attempt::Mute(why)) => DialResult::Hung(format!("through a port-forward, {why}")),
            Ok(other) => unable(other.shown()),
            Err(complaint) if complaint.to_lowercase().contains("connection refused") => {
                DialResult::Down("through a port-forward, the connection was refused (as it also is where a server binds only its pod's IP)".into())
            }
            Err(complaint) => unable(excerpt(&complaint, 300)),
        }
    }

    async fn handshake(&self, dial: &Dial, stream: impl AsyncRead + AsyncWrite + Unpin) -> Attempt {
        // A bundle that is unusable is a finding of its own. The dial still shows who answers.
        let config = ClientConfig { ca_bundle: dial.ca_bundle.clone(), ..ClientConfig::default() };
        let bundle = config.bundle().unwrap_or_default();
        let handshaking =
            handshake(stream, &dial.server_name, &bundle, None, &[b"http/1.1", b"h2"]);
        match timeout(self.timeout, handshaking).await {
            // A server that goes on to ask for a client certificate has shown its own all the same.
            Ok((_, Some(assessment))) => Attempt::Served(assessment),
            Ok((Err(why @ Failure::NothingInCommon(_)), None)) => Attempt::Unable(why.to_string()),
            Ok((Err(failure), None)) => Attempt::Broke(failure.to_string()),
            Ok((Ok(_), None)) => Attempt::Broke("it showed no certificate".into()),
            Err(_) => Attempt::Mute(format!(
                "it took the connection, but finished no TLS handshake within {:?}",
                self.timeout
            )),
        }
    }
}

async fn locate(client: &Client, is_unattended: bool) -> DialOrigin {
    // Use the address that the apiserver advertises. The kubeconfig's may be loopback even for a
    // remote one, as with a tunnel or a container.
    let versions = within(10, client.list_core_api_versions()).await.unwrap_or_default();
    let advertised = versions.server_address_by_client_cidrs.first();
    let advertised = advertised.and_then(|listed| listed.server_address.parse::<SocketAddr>().ok());
    if advertised.is_some_and(|address| UdpSocket::bind((address.ip(), 0)).is_ok()) {
        return DialOrigin::ApiserverHost;
    }
    let Ok(service_host) = std::env::var("KUBERNETES_SERVICE_HOST") else {
        return DialOrigin::Outside;
    };
    // A guard's pod looks at its own cluster, though the chart may give it another address for it.
    if is_unattended {
        return DialOrigin::Pod;
    }
    // Another pod, such as a CI job's, may be looking at another cluster than its own.
    let services = api::of_resource(client, "services", "default");
    let service = within(api::LONG_CALL, services.get("kubernetes")).await;
    if service.is_ok_and(|service| service.data["spec"]["clusterIP"] == service_host) {
        DialOrigin::Pod
    } else {
        DialOrigin::Outside
    }
}

/// What a direct dial from `origin` proves.
fn interpret(dial: &Dial, origin: DialOrigin, attempt: Attempt) -> DialResult {
    let is_loopback = dial.place.is_loopback();
    let is_url = matches!(dial.place, Place::Host(..));
    // Whether the address means the same machine here as it does to the apiserver.
    let is_same_peer = match origin {
        DialOrigin::LikeApiserver | DialOrigin::ApiserverHost => true,
        DialOrigin::Pod => !is_loopback,
        DialOrigin::Outside => is_url && !is_loopback,
    };
    // Whether our packets take the apiserver's path, so that no firewall could drop ours alone.
    let is_same_path = origin == DialOrigin::LikeApiserver
        || origin == DialOrigin::ApiserverHost && (is_url || is_loopback);
    let is_inside = is_same_peer && origin != DialOrigin::Outside;
    let why = attempt.shown();
    let is_cluster_ip = matches!(dial.place, Place::ClusterIp(_));
    match attempt {
        Attempt::Served(assessment) => {
            let names = assessment.chain.first().map(|leaf| leaf.names.as_slice());
            let is_named = !is_loopback && names.is_some_and(|n| n.contains(&dial.server_name));
            if is_same_peer || is_named || assessment.problem.is_none() {
                DialResult::Served(assessment)
            } else {
                DialResult::Unknown("from here, another server may have answered".into())
            }
        }
        Attempt::Broke(_) if is_inside => DialResult::Down(why),
        Attempt::Mute(_) if is_inside => DialResult::Hung(why),
        Attempt::Dropped(_) if is_same_path && !is_cluster_ip => DialResult::Hung(why),
        // An apiserver may route to endpoints itself, on a host with no kube-proxy.
        Attempt::Refused if is_inside && is_cluster_ip => DialResult::Refused(why),
        Attempt::Refused if is_inside => DialResult::Down(why),
        Attempt::Silent(_) if is_same_path && !is_cluster_ip => DialResult::Down(why),
        _ if is_loopback && !is_same_peer => {
            DialResult::Unknown("the apiserver's loopback is not this machine's".into())
        }
        _ => DialResult::Unknown(format!("from here, {why}")),
    }
}

fn or_both(outcome: DialResult, earlier: &str) -> DialResult {
    match outcome {
        DialResult::Unknown(why) => DialResult::Unknown(format!("{earlier}; {why}")),
        outcome => outcome,
    }
}

impl Attempt {
    fn shown(&self) -> String {
        match self {
            Self::Served(_) => "it answered".into(),
            Self::Refused => "the connection was refused".into(),
            Self::Broke(why)
            | Self::Mute(why)
            | Self::Dropped(why)
            | Self::Silent(why)
            | Self::Unable(why) => why.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trust::Problem;

    /// One letter for each of: the apiserver's host, a pod, outside.
    fn verdicts(place: &Place, attempt: impl Fn() -> Attempt) -> String {
        let dial = Dial { place: place.clone(), server_name: "h.ns.svc".into(), ca_bundle: None };
        let letter = |origin| match interpret(&dial, origin, attempt()) {
            DialResult::Served(_) => 'S',
            DialResult::Down(_) | DialResult::Hung(_) => 'D',
            DialResult::Refused(_) => 'R',
            DialResult::Unknown(_) => '?',
        };
        [DialOrigin::ApiserverHost, DialOrigin::Pod, DialOrigin::Outside]
            .map(letter)
            .iter()
            .collect()
    }

    #[test]
    fn a_failure_counts_only_where_the_apiserver_would_see_it_too() {
        let address = "192.0.2.1:443".parse().unwrap();
        let served = |problem| {
            Attempt::Served(Assessment { chain: Vec::new(), problem, untrusted: Vec::new() })
        };
        for (place, refused, silent, untrusted) in [
            (Place::Host("127.0.0.1".into(), 443), "D??", "D??", "S??"),
            (Place::Host("hook.example".into(), 443), "DD?", "D??", "SSS"),
            (Place::Endpoint(Endpoint { address, pod: None }), "DD?", "???", "SS?"),
            (Place::ClusterIp(address), "RR?", "???", "SS?"),
        ] {
            assert_eq!(verdicts(&place, || Attempt::Refused), refused, "{place}");
            assert_eq!(verdicts(&place, || Attempt::Silent(String::new())), silent, "{place}");
            assert_eq!(verdicts(&place, || served(Some(Problem::NothingServed))), untrusted);
            assert_eq!(verdicts(&place, || served(None)), "SSS", "{place}");
            assert_eq!(verdicts(&place, || Attempt::Unable(String::new())), "???", "{place}");
        }
    }
}

//! Whether a call would arrive: `service-missing`, `port-mismatch`, `no-endpoints`, `unreachable`.
//!
//! Each explains the next, so only the first is reported.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::json;

use super::commands::named;
use super::{Code, Context, Finding, Severity, grouped};
use crate::admission::message;
use crate::model::objects::{ContainerPort, Pod, Service, ServicePort, condition};
use crate::model::selector::Selector;
use crate::model::{CallTarget, DialResult, Place, ServiceBackend, ServiceRef, Snapshot};
use crate::shell::shell_word;
use crate::text::{excerpt, first_few, nearest};
use crate::trust::Assessment;

/// How the dials to one server ended.
pub struct Dials<'a>(Vec<(&'a Place, &'a DialResult)>);

impl<'a> Dials<'a> {
    pub fn of(snapshot: &'a Snapshot, target: &CallTarget) -> Self {
        let dials = snapshot.dials_for(target);
        let made = dials.iter().filter_map(|dial| snapshot.dials.get_key_value(dial));
        let mut made: Vec<_> = made.map(|(dial, outcome)| (&dial.place, outcome)).collect();
        // The ClusterIP leads to one of the endpoints, so it adds nothing once their results are
        // known.
        let is_endpoint = |place: &Place| matches!(place, Place::Endpoint(..));
        if made
            .iter()
            .any(|(at, outcome)| is_endpoint(at) && !matches!(outcome, DialResult::Unknown(_)))
        {
            made.retain(|(place, _)| is_endpoint(place));
        }
        Self(made)
    }

    pub fn served(&self) -> impl Iterator<Item = (&'a Place, &'a Assessment)> {
        self.0.iter().filter_map(|(place, outcome)| match outcome {
            DialResult::Served(assessment) => Some((*place, assessment)),
            _ => None,
        })
    }

    pub fn untried(&self) -> impl Iterator<Item = (&'a Place, &'a String)> {
        let is_alone = self.0.len() == 1;
        self.0.iter().filter_map(move |(place, outcome)| match (place, outcome) {
            (Place::ClusterIp(_), _) if !is_alone => None,
            (_, DialResult::Unknown(why) | DialResult::Refused(why)) => Some((*place, why)),
            _ => None,
        })
    }

    fn failures(&self) -> Vec<String> {
        let failed = self.0.iter().filter_map(|(place, outcome)| match outcome {
            DialResult::Down(why) | DialResult::Hung(why) => Some((why, place.to_string())),
            _ => None,
        });
        grouped(failed)
            .into_iter()
            .map(|(why, at)| format!("{}: {why}", first_few(at, 5)))
            .collect()
    }

    pub fn is_any_hung(&self) -> bool {
        self.0.iter().any(|(_, outcome)| matches!(outcome, DialResult::Hung(_)))
    }

    fn is_any_refused(&self) -> bool {
        self.0.iter().any(|(_, outcome)| {
            matches!(outcome, DialResult::Down(_) | DialResult::Hung(_) | DialResult::Refused(_))
        })
    }
}

pub fn fault(context: &Context<'_>, target: &CallTarget, dials: &Dials<'_>) -> Option<Finding> {
    let Some(reference) = &target.config.service else {
        return unreachable(target, dials)
            .map(|fault| fault.cure("Start the server at that address, or correct the url.", []));
    };
    let backend = context.snapshot.backend(reference)?;
    let Some(service) = &backend.service else {
        return Some(missing(context, target, reference, backend));
    };
    let site = Site { context, target, reference, backend, service };
    if !service.is_external() {
        let Some(port) = service.port(reference.port) else { return Some(site.lacks_port()) };
        // A port that answers is no fault, whatever the objects say.
        if dials.served().next().is_none() {
            let is_empty =
                backend.ready_endpoints(reference).is_some_and(|endpoints| endpoints.is_empty());
            let fault = site.wrong_target(port, dials, is_empty);
            if let Some(fault) = fault.or_else(|| is_empty.then(|| site.no_endpoints())) {
                return Some(fault);
            }
        }
    }
    let fault = unreachable(target, dials).map(|fault| {
        fault.cure("See why it does not serve TLS on that port:", [site.inspect("logs")])
    });
    fault.or_else(|| (service.spec.cluster_ip == "None").then(|| headless(target)))
}

/// A warning, since doctor cannot see the apiserver's flags.
fn headless(target: &CallTarget) -> Finding {
    let summary =
        format!("Its {} is headless, and the apiserver cannot route to that.", target.address());
    Finding::new(Code::Unreachable, Severity::Warning, summary)
        .undecided(["it works if the apiserver has --enable-aggregator-routing".into()])
        .cure("Create the Service again without `clusterIP: None`.", [])
}

/// A webhook on everything is also called for a port-forward to its own pod. Where the apiserver
/// refuses that, its error says why the webhook fails.
pub fn self_reported(target: &CallTarget, dials: &Dials<'_>) -> Option<Finding> {
    let said = dials.untried().find_map(|(_, why)| message::failure_of(why, &target.entry))?;
    let said = said.split("; from here, ").next().unwrap_or(said);
    let (code, cure) = if said.contains("x509: ") {
        (Code::CertificateUntrusted, "Have it serve a certificate that the caBundle trusts.")
    } else {
        (Code::Unreachable, "See why its pods do not answer.")
    };
    let summary = format!("The apiserver's own call to {} fails.", target.address());
    Some(
        Finding::new(code, Severity::Error, summary)
            .evidence([format!(
                "it gates port-forwards too, and the apiserver refused one with{said}"
            )])
            .cure(format!("{cure} For the details, run doctor on a node with --via direct."), []),
    )
}

fn missing(
    context: &Context<'_>,
    target: &CallTarget,
    reference: &ServiceRef,
    backend: &ServiceBackend,
) -> Finding {
    let snapshot = context.snapshot;
    let namespace = &reference.namespace;
    let seen = if !snapshot.may_have_namespace(namespace) {
        format!("its namespace, {namespace}, does not exist either")
    } else {
        format!("the namespace {namespace} has no Service {}", reference.name)
    };
    let elsewhere = backend.elsewhere.iter().take(5).map(|elsewhere| {
        format!("a Service {} exists in the namespace {elsewhere}", reference.name)
    });
    let summary = format!("Its {} does not exist.", target.address());
    Finding::new(Code::ServiceMissing, Severity::Error, summary)
        .evidence([seen])
        .evidence(elsewhere)
}

fn unreachable(target: &CallTarget, dials: &Dials<'_>) -> Option<Finding> {
    let failures = Some(dials.failures()).filter(|failures| !failures.is_empty())?;
    let summary = match dials.served().count() {
        0 => format!("A dial to {} failed.", target.address()),
        _ => format!("Some ready endpoints of {} do not answer.", target.address()),
    };
    Some(Finding::new(Code::Unreachable, Severity::Error, summary).evidence(failures))
}

struct Site<'a> {
    context: &'a Context<'a>,
    target: &'a CallTarget,
    reference: &'a ServiceRef,
    backend: &'a ServiceBackend,
    service: &'a Service,
}

impl Site<'_> {
    fn lacks_port(&self) -> Finding {
        let wanted = self.reference.port;
        let ports: Vec<_> = self.service.tcp_ports().map(|port| port.port.to_string()).collect();
        let offered = if ports.is_empty() { "none".into() } else { first_few(&ports, 8) };
        let summary = format!("It calls port {wanted}, which its {} lacks.", self.target.address());
        let edit = format!("edit {}", named("service", &self.reference.name));
        Finding::new(Code::PortMismatch, Severity::Error, summary)
            .evidence([format!("the Service's TCP ports: {offered}")])
            .cure(
                format!("Name one of those as the service's port in the caller, or add port {wanted} to the Service:"),
                [self.kubectl(&edit)],
            )
    }

    fn wrong_target(
        &self,
        port: &ServicePort,
        dials: &Dials<'_>,
        is_empty: bool,
    ) -> Option<Finding> {
        let pods = self.backend.pods.as_ref().filter(|pods| !pods.is_empty())?;
        let declared: Vec<_> = pods.iter().flat_map(Pod::tcp_ports).collect();
        let (target, is_certain) = match port.target_port.clone() {
            Some(IntOrString::String(name)) if !name.is_empty() => {
                (declared.iter().all(|port| port.name != name).then_some(name)?, true)
            }
            // A container need not declare a numbered port, so pods that declare no ports are no
            // sign of a mismatch.
            target => {
                let number = match target {
                    Some(IntOrString::Int(number)) if number != 0 => number,
                    _ => port.port.into(),
                };
                let is_wrong = !declared.is_empty()
                    && declared.iter().all(|port| i32::from(port.container_port) != number);
                (is_wrong.then(|| number.to_string())?, is_empty || dials.is_any_refused())
            }
        };
        let shown = |port: &&ContainerPort| match port.name.as_str() {
            "" => port.container_port.to_string(),
            name => format!("{} ({name})", port.container_port),
        };
        let ports: std::collections::BTreeSet<_> = declared.iter().map(shown).collect();
        let ports = if ports.is_empty() { "no port".into() } else { first_few(ports, 8) };
        let address = self.target.address();
        let number = port.port;
        let summary = format!(
            "Its {address} sends port {number} to targetPort {target}, but its pods declare {ports}."
        );
        let severity = if is_certain { Severity::Error } else { Severity::Warning };
        let selected = first_few(pods.iter().map(|pod| &pod.metadata.name), 4);
        let caveat =
            format!("could not dial {target}; a pod may listen on a port that it does not declare");
        let fault = Finding::new(Code::PortMismatch, severity, summary)
            .evidence([format!("it selects {selected}")])
            .evidence(dials.failures())
            // A pod that has crashed may well listen on a port that it does not declare.
            .evidence(if is_empty { self.no_endpoints().evidence } else { Vec::new() })
            .undecided((!is_certain).then_some(caveat));
        let Some(likely) = likeliest(&target, &declared) else {
            return Some(fault.cure(format!("Give the container's port the name {target}."), []));
        };
        // Keyed by port, so that it needs no index and leaves the other ports alone.
        let patch = json!({"spec": {"ports": [{"port": port.port, "targetPort": likely}]}});
        let name = named("service", &self.reference.name);
        let patch = format!("patch {name} -p {}", shell_word(&patch.to_string()));
        Some(fault.cure(
            format!("If the webhook listens on {likely}, correct the targetPort in the Service's source, and here:"),
            [self.kubectl(&patch)],
        ))
    }

    fn no_endpoints(&self) -> Finding {
        let selector = Selector::of(&self.service.spec.selector).0.to_string();
        let evidence = match self.backend.pods.as_deref() {
            _ if selector.is_empty() => {
                vec![
                    "it has no selector, and no EndpointSlice lists a ready address for that port"
                        .into(),
                ]
            }
            None => vec!["no EndpointSlice lists a ready address for that port".into()],
            Some([]) => vec![format!("no pod matches its selector, {selector}")],
            Some(pods) => grouped(pods.iter().map(|pod| (state(pod), &pod.metadata.name)))
                .into_iter()
                .map(|(state, names)| format!("pod {}: {state}", first_few(names, 4)))
                .collect(),
        };
        let summary = format!("Its {} has no ready endpoint.", self.target.address());
        let fault = Finding::new(Code::NoEndpoints, Severity::Error, summary).evidence(evidence);
        match self.backend.pods.as_deref() {
            Some([]) => fault.cure(
                "Scale its workload up, or see why that makes no pod:",
                [self.kubectl("get deployments,daemonsets,statefulsets,events")],
            ),
            _ => fault.cure("See why nothing is ready:", [self.inspect("describe pods")]),
        }
    }

    fn kubectl(&self, words: &str) -> String {
        self.context.commands.kubectl(&self.reference.namespace, words)
    }

    fn inspect(&self, verb: &str) -> String {
        let words = match Selector::of(&self.service.spec.selector).0.to_string().as_str() {
            "" => format!("describe {}", named("service", &self.reference.name)),
            selector => format!("{verb} -l {}", shell_word(selector)),
        };
        self.kubectl(&words)
    }
}

/// The declared port that was probably meant: one named as a webhook's is, or else the nearest.
fn likeliest(target: &str, declared: &[&ContainerPort]) -> Option<u16> {
    let alike = nearest(target, declared.iter().map(|port| port.name.as_str()));
    let rank = |port: &&&ContainerPort| {
        let is_telling = ["webhook", "https"].iter().any(|word| port.name.contains(word));
        let distance =
            target.parse::<u16>().map_or(0, |number| number.abs_diff(port.container_port));
        (alike.first() != Some(&port.name.as_str()), !is_telling, distance)
    };
    declared.iter().min_by_key(rank).map(|port| port.container_port)
}

fn state(pod: &Pod) -> String {
    let status = &pod.status;
    let mut waiting = status.container_statuses.iter().map(|status| &status.state.waiting.reason);
    let unscheduled = condition(&status.conditions, "PodScheduled").filter(|c| c.status == "False");
    match (waiting.find(|reason| !reason.is_empty()), unscheduled) {
        _ if pod.metadata.deletion_timestamp.is_some() => "terminating".into(),
        (Some(reason), _) => excerpt(reason, 100),
        (_, Some(condition)) => format!("not scheduled: {}", excerpt(&condition.message, 200)),
        _ => format!("{}, and not among the ready endpoints", status.phase),
    }
}

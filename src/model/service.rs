//! Where a Service's port leads, without cluster DNS and without kube-proxy.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use super::ServiceRef;
use super::objects::{EndpointSlice, Service, SliceEndpoint};

/// Where to dial.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Host(String, u16),
    Service {
        cluster_ip: Option<SocketAddr>,
        /// The ready ones.
        endpoints: Vec<Endpoint>,
    },
    /// Says why there is no address.
    Nowhere(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// Its namespace and name.
    pub pod: Option<(String, String)>,
}

impl ServiceRef {
    /// Its namespace and name.
    pub fn key(&self) -> (String, String) {
        (self.namespace.clone(), self.name.clone())
    }

    /// `service` is `None` where it does not exist. `slices` are its own.
    pub fn resolve<'a>(
        &self,
        service: Option<&Service>,
        slices: impl IntoIterator<Item = &'a EndpointSlice>,
    ) -> Target {
        let shown = format!("its Service {}/{}", self.namespace, self.name);
        let Some(service) = service else {
            return Target::Nowhere(format!("{shown} does not exist"));
        };
        if service.is_external() {
            return Target::Host(service.spec.external_name.clone(), self.port);
        }
        let Some(port) = service.port(self.port) else {
            return Target::Nowhere(format!("{shown} has no port {}", self.port));
        };
        let mut endpoints = BTreeSet::new();
        for slice in slices {
            let named = slice.ports.iter().find(|listed| listed.name == port.name);
            let Some(number) = named.and_then(|listed| u16::try_from(listed.port?).ok()) else {
                continue;
            };
            let ready =
                slice.endpoints.iter().filter(|endpoint| endpoint.conditions.ready != Some(false));
            endpoints.extend(ready.filter_map(|endpoint| self.endpoint(endpoint, number)));
        }
        // A dual-stack Service lists each pod twice, and its ClusterIP leads to the first family.
        let family = service.spec.ip_families.first();
        let is_first = |endpoint: &Endpoint| {
            family.is_none_or(|family| endpoint.address.is_ipv4() == (family == "IPv4"))
        };
        let cluster_ip = service.spec.cluster_ip.parse::<IpAddr>().ok();
        // A headless Service may name both families and have endpoints only in the second.
        if cluster_ip.is_some() || endpoints.iter().any(is_first) {
            endpoints.retain(is_first);
        }
        Target::Service {
            cluster_ip: cluster_ip.map(|ip| (ip, self.port).into()),
            endpoints: endpoints.into_iter().collect(),
        }
    }

    fn endpoint(&self, endpoint: &SliceEndpoint, port: u16) -> Option<Endpoint> {
        let ip: IpAddr = endpoint.addresses.first()?.parse().ok()?;
        let owner = &endpoint.target_ref;
        let namespace = if owner.namespace.is_empty() { &self.namespace } else { &owner.namespace };
        let pod = (owner.kind == "Pod").then(|| (namespace.clone(), owner.name.clone()));
        Some(Endpoint { address: (ip, port).into(), pod })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn resolve(spec: Value, slices: Value) -> Target {
        let service: Service = serde_json::from_value(json!({"spec": spec})).unwrap();
        let slices: Vec<EndpointSlice> = serde_json::from_value(slices).unwrap();
        let reference = ServiceRef {
            namespace: "n".into(),
            name: "s".into(),
            path: None,
            port: 443,
            unknown: Default::default(),
        };
        reference.resolve(Some(&service), &slices)
    }

    fn addresses(target: Target) -> Vec<String> {
        let Target::Service { cluster_ip, endpoints } = target else { panic!("{target:?}") };
        let all = cluster_ip.into_iter().chain(endpoints.iter().map(|endpoint| endpoint.address));
        all.map(|address| address.to_string()).collect()
    }

    fn slice(port: Value, ip: &str, ready: Value) -> Value {
        let ports = json!([{"name": "metrics", "port": 1}, {"name": "https", "port": port}]);
        json!({"ports": ports, "endpoints": [{"addresses": [ip], "conditions": {"ready": ready}}]})
    }

    #[test]
    fn a_dual_stack_service_gives_each_pod_once_in_its_first_family() {
        let slices = json!(["10.0.0.1", "fd00::1"].map(|ip| slice(json!(8443), ip, json!(true))));
        for (cluster_ip, families, expected) in [
            ("10.96.0.1", ["IPv4", "IPv6"], &["10.96.0.1:443", "10.0.0.1:8443"][..]),
            ("fd96::1", ["IPv6", "IPv4"], &["[fd96::1]:443", "[fd00::1]:8443"]),
            ("None", ["IPv6", "IPv4"], &["[fd00::1]:8443"]),
        ] {
            let spec = json!({"clusterIP": cluster_ip, "ipFamilies": families, "ports": [{"name": "https", "port": 443}]});
            assert_eq!(addresses(resolve(spec, slices.clone())), expected);
        }
        let headless = json!({"clusterIP": "None", "ipFamilies": ["IPv4", "IPv6"], "ports": [{"name": "https", "port": 443}]});
        assert_eq!(addresses(resolve(headless, json!([slices[1]]))), ["[fd00::1]:8443"]);
    }

    #[test]
    fn only_ready_addresses_with_a_usable_port_are_endpoints() {
        let slices = json!([
            slice(json!(8443), "10.0.0.1", json!(null)),
            slice(json!(8443), "10.0.0.2", json!(false)),
            slice(json!(null), "10.0.0.3", json!(true)),
            slice(json!(70_000), "10.0.0.4", json!(true)),
            slice(json!(8443), "host.example", json!(true)),
        ]);
        let spec = json!({"ports": [{"name": "https", "port": 443}]});
        assert_eq!(addresses(resolve(spec, slices)), ["10.0.0.1:8443"]);
    }

    #[test]
    fn an_external_name_is_a_host_and_a_udp_port_is_none() {
        let external = json!({"type": "ExternalName", "externalName": "hook.example"});
        assert_eq!(resolve(external, json!([])), Target::Host("hook.example".into(), 443));
        let udp = resolve(json!({"ports": [{"port": 443, "protocol": "UDP"}]}), json!([]));
        assert_eq!(udp, Target::Nowhere("its Service n/s has no port 443".into()));
    }
}

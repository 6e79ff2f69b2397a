//! Which webhooks' pods may start past which, by discovery's rules.

use super::*;
use crate::admission::{Envelope, Operation};

const CONTROLLER: &str = "system:serviceaccount:kube-system:replicaset-controller";

/// `mesh` and `policy` each gate every pod, from a namespace of their name.
fn ring() -> Configurations {
    let mut cluster = cluster(&["mesh", "policy"]);
    for name in ["mesh", "policy"] {
        edit(&mut cluster, &key(name), |live| {
            live.entries[0].client_config.service.as_mut().unwrap().namespace = name.into()
        });
    }
    cluster
}

fn discovering() -> Replica {
    let mut replica = Replica::new().successor(json!([]), json!([]));
    replica.config.cluster.discover = Some(Default::default());
    replica
}

fn lose_pods(replica: &mut Replica) {
    let spec = json!({"selector": {"app": "hook"}, "ports": [{"port": 443}]});
    replica.service = Some(Arc::new(serde_json::from_value(json!({"spec": spec})).unwrap()));
    replica.reachability = reaches(Some("it has no endpoint"));
}

/// A binding names the account `hook` in `mesh`, and the pods there have this one.
fn with_account(account: &str) -> Watched {
    let accounts_behind = [(("mesh".into(), "hook".into()), account.into())].into();
    Watched { accounts_behind, ..with_binding("mesh", "hook") }
}

/// Whether that user's pod in `mesh`, and one in `policy`, is critical at `policy`.
fn passes(outputs: &Outputs, user: &str) -> [bool; 2] {
    let route = outputs.routes.iter().find(|route| route.name.configuration() == "policy").unwrap();
    ["mesh", "policy"].map(|namespace| {
        let critical = route.mounts[0].rules.classify(&Envelope::sample(
            user,
            Operation::Create,
            "pods",
            namespace,
        ));
        assert!(critical.is_none_or(|critical| !critical.beyond_tenants));
        critical.is_some()
    })
}

#[test]
fn a_discovered_webhooks_namespace_is_critical_only_for_controllers_and_while_it_has_no_pod() {
    let mut replica = discovering();
    let mut cluster = ring();
    assert_eq!(passes(&replica.settle(&mut cluster).1, CONTROLLER), [false, false]);
    lose_pods(&mut replica);
    let outputs = replica.settle(&mut cluster).1;
    assert_eq!(
        [passes(&outputs, CONTROLLER), passes(&outputs, "ann")],
        [[false, true], [false; 2]]
    );
    assert!(
        states(&outputs).iter().all(|state| state.contains(" partial: "))
            && outputs.status.cycles.len() == 1
    );
    assert!(outputs.wanted.accounts_behind.is_empty(), "no binding names an account there");

    replica.config.cluster.own_namespace = false;
    assert_eq!(passes(&replica.settle(&mut cluster).1, CONTROLLER), [false, false]);
}

#[test]
fn a_ring_heals_on_a_binding_to_its_pods_own_account() {
    let watched: [fn() -> Watched; 2] = [|| with_account("another"), || with_account("hook")];
    let mut replica = discovering();
    let mut cluster = ring();
    lose_pods(&mut replica);
    for (watched, heals) in watched.into_iter().zip([false, true]) {
        replica.watched = watched;
        let outputs = replica.settle(&mut cluster).1;
        assert_eq!(
            (passes(&outputs, CONTROLLER), outputs.status.cycles.is_empty()),
            ([heals, true], heals)
        );
    }
}

#[test]
fn a_ring_heals_where_one_member_can_mutate_the_others_pods() {
    let mut replica = discovering();
    let mut cluster = ring();
    let mut mesh = (*cluster.remove(&key("mesh")).unwrap()).clone();
    mesh.key.phase = Phase::Mutating;
    cluster.insert(mesh.key.clone(), Arc::new(mesh));
    let outputs = replica.settle(&mut cluster).1;
    assert!(outputs.status.cycles.is_empty() && passes(&outputs, CONTROLLER) == [false; 2]);
    lose_pods(&mut replica);
    assert_eq!(passes(&replica.settle(&mut cluster).1, CONTROLLER), [true; 2]);
}

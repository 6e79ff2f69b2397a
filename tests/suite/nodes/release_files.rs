//! What `make dist` writes, used with no Rust, no Helm and no checkout.

use std::process::Command;

use serde_json::Value;

use super::lab::{GMSA, Vendor, scenario};
use crate::shipping::{read_yaml, repository, run};
use crate::support::guard::Output;
use crate::support::webhook::Fault;
use crate::support::{Folder, assert_has};

fn archive() -> String {
    format!(
        "webhook-guard-{}-{}-unknown-linux-gnu.tar.gz",
        env!("CARGO_PKG_VERSION"),
        std::env::consts::ARCH
    )
}

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn the_plugin_frees_a_node_and_install_yaml_protects_the_webhook_until_it_is_deleted() {
    scenario(|lab| {
        let (mut vendor, bin) = (Vendor::on_pods(lab), Folder::new());
        let before = lab.configurations();
        run("tar", &["-xzf", &repository(&format!("dist/{}", archive())), "-C", &bin.path("")]);
        std::fs::copy(run("sh", &["-c", "command -v kubectl"]).trim(), bin.path("kubectl"))
            .unwrap();
        std::fs::copy(repository("dist/install.yaml"), bin.path("install.yaml")).unwrap();
        let kubectl = |words: &str| {
            let mut command = Command::new(bin.path("kubectl"));
            Output::of(
                command.args(words.split(' ')).env("PATH", bin.root()).current_dir(bin.root()),
            )
            .success()
            .stdout
        };

        vendor.break_with(lab, Fault::RegeneratedCa);
        lab.join(2);
        assert_has(
            &kubectl(&format!("webhook-guard rescue {GMSA}")),
            &["To undo: kubectl webhook-guard rescue --undo"],
        );
        lab.await_ready(2);

        kubectl("apply -f install.yaml");
        kubectl("-n kube-system rollout status deployment/webhook-guard --timeout 5m");
        lab.await_protected();
        lab.await_bypass();
        lab.assert_tenants_are_refused();

        kubectl("delete -f install.yaml");
        lab.wait("they go to the webhook again", || {
            !lab.try_pod("kube-system", "critical").is_ok()
        });
        kubectl("webhook-guard release --all");
        assert_eq!(lab.configurations(), before);
    });
}

#[test]
#[ignore = "needs `make dist`: run `make e2e`"]
fn the_checksums_the_krew_manifest_and_the_sbom_describe_the_files() {
    let checked =
        run("sh", &["-c", "cd \"$0\" && sha256sum --check SHA256SUMS", &repository("dist")]);
    assert_eq!(checked.lines().count() + 1, std::fs::read_dir(repository("dist")).unwrap().count());
    assert_has(&checked, &[".tgz", "-image-", "install.yaml"]);
    let listing = run("tar", &["-tzf", &repository(&format!("dist/{}", archive()))]);
    assert_has(
        &listing,
        &["completions/webhook-guard.bash", "man/webhook-guard-rescue.1", "LICENSE"],
    );

    let krew = read_yaml("dist/webhook-guard.yaml").remove(0);
    let is_ours = |it: &&Value| it["uri"].as_str().unwrap().ends_with(&archive());
    let platform = krew["spec"]["platforms"].as_array().unwrap().iter().find(is_ours).unwrap();
    let sums = std::fs::read_to_string(repository("dist/SHA256SUMS")).unwrap();
    assert_has(&sums, &[&format!("{}  {}", platform["sha256"].as_str().unwrap(), archive())]);
    assert!(listing.lines().any(|name| platform["bin"] == name), "{listing}");

    let sbom = read_yaml(&format!("dist/{}", archive().replace(".tar.gz", ".cdx.json"))).remove(0);
    let has =
        |name: &str| sbom["components"].as_array().unwrap().iter().any(|it| it["name"] == name);
    assert_eq!(["rustls", "criterion"].map(has), [true, false]);
}

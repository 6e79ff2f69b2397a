//! The three pure steps that every review goes through.

#![allow(clippy::unwrap_used)]

#[path = "end_to_end/review.rs"]
mod review;

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use serde_json::json;
use webhook_guard::admission::{Envelope, Verdict};
use webhook_guard::policy::presets::Critical;

fn envelope(criterion: &mut Criterion) {
    for (label, bytes) in [("4 KB", 4_000), ("1 MB", 1_000_000)] {
        let body = review::pod("shop", bytes).into_bytes();
        criterion.bench_function(&format!("envelope, {label}"), |b| {
            b.iter(|| Envelope::read(black_box(&body)).unwrap())
        });
        criterion.bench_function(&format!("every byte, {label}"), |b| {
            b.iter(|| Envelope::read_whole(black_box(&body)).unwrap())
        });
    }
}

fn verdict(criterion: &mut Criterion) {
    let (request, headers) =
        (Envelope::read(review::pod("shop", 0).as_bytes()).unwrap(), http::HeaderMap::new());
    let denial = json!({"uid": review::UID, "allowed": false, "status": {"code": 403, "message": "the policy says no"}});
    for (label, response) in
        [("allowed", json!({"uid": review::UID, "allowed": true})), ("denied", denial)]
    {
        let body = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}).to_string();
        criterion.bench_function(&format!("verdict, {label}"), |b| {
            b.iter(|| Verdict::read(&request, None, &headers, black_box(body.as_bytes())).unwrap())
        });
    }
}

fn rules(criterion: &mut Criterion) {
    let rules = Critical::default().rules(&webhook_guard::policy::Installed::everything());
    for (label, namespace) in [("critical", "kube-system"), ("ordinary", "shop")] {
        let request = Envelope::read(review::pod(namespace, 0).as_bytes()).unwrap();
        criterion.bench_function(&format!("rules, {label}"), |b| {
            b.iter(|| rules.classify(black_box(&request)))
        });
    }
}

criterion_group! {
    name = decisions;
    config = Criterion::default().warm_up_time(std::time::Duration::from_millis(500)).measurement_time(std::time::Duration::from_secs(2));
    targets = envelope, verdict, rules
}
criterion_main!(decisions);

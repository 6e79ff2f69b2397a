//! Runs the target that `TARGET` names under libFuzzer, and writes its seeds to `CORPUS` first.

#![no_main]

#[path = "../suite/properties/targets.rs"]
mod targets;

use std::sync::LazyLock;

use targets::{TARGETS, Target};

static CHOSEN: LazyLock<Target> = LazyLock::new(|| {
    let name = std::env::var("TARGET").unwrap_or_default();
    TARGETS.into_iter().find(|target| target.name == name).expect("TARGET names no target")
});

libfuzzer_sys::fuzz_target!(
    init: {
        let corpus = std::env::var("CORPUS").expect("CORPUS is not set");
        for (at, seed) in (CHOSEN.seeds)().iter().enumerate() {
            std::fs::write(format!("{corpus}/seed-{at}"), seed).expect("cannot write to CORPUS");
        }
    },
    |bytes: &[u8]| {
        (CHOSEN.check)(bytes);
    }
);

//! Cargo's build script: hands `layout.ld` to the linker.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=src/link/layout.ld");
    let is = |name, value| var(name).is_ok_and(|its| its == value);
    // GNU ld and lld read the script. Others, such as mold, would refuse it.
    let flags = var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let has_own_linker = var("RUSTC_LINKER").is_ok() || flags.contains("link");
    if is("PROFILE", "release")
        && is("CARGO_CFG_TARGET_OS", "linux")
        && !has_own_linker
        && let Ok(root) = var("CARGO_MANIFEST_DIR")
    {
        println!("cargo::rustc-link-arg-bins=-T{root}/src/link/layout.ld");
    }
}

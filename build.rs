//! Builds the probe, a cdylib that the binary embeds.
//!
//! Stable cargo has no dependencies on artifacts, and `cargo package` leaves out any folder
//! that has a manifest, so the probe's manifest is written here.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const DEPENDENCIES: [&str; 5] = ["cudarc", "libc", "postcard", "rustc-hash", "serde"];

fn main() {
    for path in ["src/instrument/probe", "src/instrument/wire.rs", "src/gpu_events.rs", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={path}");
    }
    assert_eq!(variable("CARGO_CFG_TARGET_OS"), "linux", "gpuspan builds for Linux only");
    let root = PathBuf::from(variable("CARGO_MANIFEST_DIR"));
    let folder = PathBuf::from(variable("OUT_DIR")).join("probe");
    fs::create_dir_all(&folder).expect("OUT_DIR is writable");
    fs::write(folder.join("Cargo.toml"), manifest(&root)).expect("OUT_DIR is writable");
    if let Ok(lock) = fs::read(root.join("Cargo.lock")) {
        fs::write(folder.join("Cargo.lock"), lock).expect("OUT_DIR is writable");
    }

    // The outer build has usually fetched all that is needed.
    let target = variable("TARGET");
    let built = [true, false].into_iter().any(|offline| build(&root, &folder, &target, offline));
    assert!(built, "the probe did not build; cargo's messages are above");
    let library = folder.join("target").join(target).join("release/libgpuspan_probe.so");
    println!("cargo::rustc-env=GPUSPAN_PROBE={}", library.display());
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

/// The probe's dependencies are declared as the package declares them.
fn manifest(root: &Path) -> String {
    let text = fs::read_to_string(root.join("Cargo.toml")).expect("the package has a manifest");
    let package: toml::Table = text.parse().expect("cargo has read the manifest");
    let dependencies: toml::Table =
        DEPENDENCIES.iter().map(|name| ((*name).to_owned(), package["dependencies"][name].clone())).collect();
    let source = root.join("src/instrument/probe/lib.rs").display().to_string();
    toml::toml! {
        dependencies = dependencies

        [workspace]

        [package]
        name = "gpuspan-probe"
        version = "0.0.0"
        edition = "2024"

        [lib]
        path = source
        crate-type = ["cdylib"]

        [profile.release]
        panic = "unwind"
        lto = true
        strip = true
    }
    .to_string()
}

fn build(root: &Path, folder: &Path, target: &str, offline: bool) -> bool {
    let mut cargo = Command::new(variable("CARGO"));
    cargo.current_dir(root).args(["rustc", "--release", "--lib", "--target", target]);
    cargo.arg("--manifest-path").arg(folder.join("Cargo.toml"));
    // Sharing the outer target folder would deadlock on its lock.
    cargo.arg("--target-dir").arg(folder.join("target"));
    cargo.args(offline.then_some("--offline"));
    // CUPTI and the probe's thread keep pointers into the library, so it must never be unloaded.
    cargo.args(["--", "-Clink-arg=-Wl,-z,nodelete"]);
    // Lints, coverage and sanitizers of the outer build must not follow the probe into an app.
    for name in
        ["RUSTC_WORKSPACE_WRAPPER", "RUSTFLAGS", "CARGO_PROFILE_RELEASE_PANIC", "CARGO_BUILD_BUILD_DIR"]
    {
        cargo.env_remove(name);
    }
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "");
    cargo.status().is_ok_and(|status| status.success())
}

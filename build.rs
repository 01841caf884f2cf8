//! Builds the probe, a cdylib, and lists it with the hook for the sidecar to embed. The library alone needs neither.
//!
//! Stable cargo has no dependencies on artifacts, and `cargo package` leaves out any folder
//! that has a manifest, so the probe's manifest is written here.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The dependencies are as in `Cargo.toml`, which `tests/test_features.py` checks. A parser to read
/// them from there would add seconds to every install.
const MANIFEST: &str = r#"
[workspace]

[package]
name = "gpuspan-probe"
version = "0.0.0"
edition = "2024"

[dependencies]
cudarc = { version = "0.19.10", default-features = false, features = ["std", "driver", "nvrtc", "dynamic-loading", "cuda-12000"] }
libc = { version = "0.2" }
postcard = { version = "1", default-features = false, features = ["use-std"] }
rustc-hash = { version = "2" }
serde = { version = "1", features = ["derive", "rc"] }

[profile.release]
panic = "unwind"
lto = true
strip = true

[lib]
crate-type = ["cdylib"]
"#;
const HOOK: &str = "src/instrument/python";
const ATTEMPT: &str = "src/instrument/probe/guard/attempt.c";
const PRELOAD: &str = "src/instrument/preload.rs";

fn main() {
    if !cfg!(feature = "sidecar") {
        return println!("cargo::rerun-if-changed=build.rs");
    }
    for path in
        ["src/instrument/probe", "src/instrument/wire.rs", "src/gpu_events.rs", "Cargo.lock", HOOK, PRELOAD]
    {
        println!("cargo::rerun-if-changed={path}");
    }
    assert_eq!(variable("CARGO_CFG_TARGET_OS"), "linux", "gpuspan builds for Linux only");
    let root = PathBuf::from(variable("CARGO_MANIFEST_DIR"));
    let folder = PathBuf::from(variable("OUT_DIR")).join("probe");
    fs::create_dir_all(&folder).expect("OUT_DIR is writable");
    let source = root.join("src/instrument/probe/lib.rs").display().to_string();
    // Rust's escapes would not suit TOML, which needs only these two.
    let source = source.replace('\\', r"\\").replace('"', r#"\""#);
    let manifest = format!("{MANIFEST}path = \"{source}\"\n");
    fs::write(folder.join("Cargo.toml"), manifest).expect("OUT_DIR is writable");
    if let Ok(lock) = fs::read(root.join("Cargo.lock")) {
        fs::write(folder.join("Cargo.lock"), lock).expect("OUT_DIR is writable");
    }

    // The outer build has usually fetched all that is needed.
    let target = variable("TARGET");
    let object = compile_c(&root.join(ATTEMPT), &folder);
    println!("cargo::rustc-link-arg-examples={}", object.display());
    let built = [true, false].into_iter().any(|offline| build(&root, &folder, &object, &target, offline));
    assert!(built, "the probe did not build; cargo's messages are above");
    let library = folder.join("target").join(&target).join("release/libgpuspan_probe.so");
    let preload = folder.with_file_name("preload.so");
    assert!(build_preload(&root, &preload, &target), "{PRELOAD} did not build; rustc's messages are above");
    let mut files = python_files(&root.join(HOOK), Path::new("python"));
    files.sort();
    let entries = files.into_iter().map(|(name, path)| format!("({name:?}, include_bytes!({path:?})),"));
    let libraries = format!("(PROBE, include_bytes!({library:?})), (PRELOAD, include_bytes!({preload:?})),");
    let list = format!("&[{libraries} {}]", entries.collect::<String>());
    fs::write(folder.with_file_name("assets.rs"), list).expect("OUT_DIR is writable");
}

/// Each file's path under `name`, and its real one.
fn python_files(folder: &Path, name: &Path) -> Vec<(PathBuf, PathBuf)> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).expect("the package has the hook").flatten() {
        let (name, path) = (name.join(entry.file_name()), entry.path());
        if path.is_dir() {
            files.extend(python_files(&path, &name));
        } else if path.extension().is_some_and(|extension| extension == "py") {
            files.push((name, path));
        }
    }
    files
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

/// The object is named for its content, so that cargo links the probe anew when that changes.
fn compile_c(source: &Path, folder: &Path) -> PathBuf {
    let mut compiler = cc::Build::new();
    compiler.file(source).flag("-fexceptions").opt_level(2).extra_warnings(false).cargo_metadata(false);
    let compiled = compiler.compile_intermediates().pop().expect("one source gives one object");
    let mut hasher = DefaultHasher::new();
    fs::read(&compiled).expect("OUT_DIR is readable").hash(&mut hasher);
    let object = folder.join(format!("{:x}.o", hasher.finish()));
    fs::rename(compiled, &object).expect("OUT_DIR is writable");
    object
}

fn build(root: &Path, folder: &Path, object: &Path, target: &str, offline: bool) -> bool {
    let mut cargo = Command::new(variable("CARGO"));
    cargo.current_dir(root).args(["rustc", "--release", "--lib", "--target", target]);
    cargo.arg("--manifest-path").arg(folder.join("Cargo.toml"));
    // Sharing the outer target folder would deadlock on its lock.
    cargo.arg("--target-dir").arg(folder.join("target"));
    cargo.args(offline.then_some("--offline"));
    // CUPTI and the probe's thread keep pointers into the library, so it must never be unloaded.
    cargo.args(["--", "-Clink-arg=-Wl,-z,nodelete"]);
    cargo.arg(format!("-Clink-arg={}", object.display()));
    // cudarc has no way to be told which library is the driver.
    cargo.arg("-Clink-arg=-Wl,--defsym=dlopen=gpuspan_open_driver");
    // Lints, coverage and sanitizers of the outer build must not follow the probe into an app.
    for name in
        ["RUSTC_WORKSPACE_WRAPPER", "RUSTFLAGS", "CARGO_PROFILE_RELEASE_PANIC", "CARGO_BUILD_BUILD_DIR"]
    {
        cargo.env_remove(name);
    }
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "");
    cargo.status().is_ok_and(|status| status.success())
}

/// It has no dependencies, so it needs no cargo.
fn build_preload(root: &Path, library: &Path, target: &str) -> bool {
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.arg(root.join(PRELOAD)).arg("-o").arg(library).args(["--target", target]);
    rustc.args(["--edition=2024", "--crate-type=cdylib", "-O", "-Cpanic=abort", "-Cstrip=symbols"]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.status().is_ok_and(|status| status.success())
}

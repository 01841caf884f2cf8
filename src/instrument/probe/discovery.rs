//! Where to look for CUPTI. A second copy beside the app's own would break both.

use std::path::{Path, PathBuf};

/// The places to try, best first, given the process's `/proc/self/maps`.
pub fn candidates(maps: &str, explicit: Option<PathBuf>) -> Vec<PathBuf> {
    let mut mapped: Vec<&Path> =
        maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..]))).collect();
    mapped.dedup();
    let named = |prefix: &str| {
        let has_prefix =
            |path: &&Path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix));
        mapped.iter().copied().find(has_prefix)
    };
    if let Some(loaded) = named("libcupti") {
        return vec![loaded.to_owned()];
    }
    if let Some(explicit) = explicit {
        return vec![explicit];
    }

    let runtime = named("libcudart");
    let mut folders: Vec<PathBuf> = runtime.and_then(Path::parent).map(Path::to_owned).into_iter().collect();
    let is_packages = |folder: &&Path| folder.ends_with("site-packages") || folder.ends_with("dist-packages");
    for packages in mapped.iter().filter_map(|path| path.ancestors().find(is_packages)) {
        for wheel in ["nvidia/cu13/lib", "nvidia/cuda_cupti/lib"].map(|wheel| packages.join(wheel)) {
            if !folders.contains(&wheel) {
                folders.push(wheel);
            }
        }
    }
    // The empty folder leaves the search to the dynamic loader.
    folders.extend(["", "/usr/local/cuda/lib64", "/usr/local/cuda/extras/CUPTI/lib64"].map(PathBuf::from));
    let runs_12 = runtime.is_some_and(|path| path.to_string_lossy().contains(".so.12"));
    let names =
        if runs_12 { ["libcupti.so.12", "libcupti.so.13"] } else { ["libcupti.so.13", "libcupti.so.12"] };
    names.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const RUNTIME: &str =
        "7f00-7f01 r-xp 0 08:01 1  /my env/site-packages/nvidia/cuda_runtime/lib/libcudart.so.12\n";

    #[test]
    fn a_loaded_copy_is_the_only_choice() {
        let maps = format!("{RUNTIME}7f02-7f03 r-xp 0 08:01 2  /torch/lib/libcupti-ae79a72e.so.12\n");
        assert_eq!(
            candidates(&maps, Some("/other.so".into())),
            [Path::new("/torch/lib/libcupti-ae79a72e.so.12")]
        );
    }

    #[test]
    fn the_wheel_of_the_runtimes_version_comes_before_the_system() {
        let found = candidates(RUNTIME, None);
        let place = |path: &str| found.iter().position(|candidate| candidate == Path::new(path)).unwrap();
        assert!(
            place("/my env/site-packages/nvidia/cuda_cupti/lib/libcupti.so.12") < place("libcupti.so.12")
        );
        assert!(place("libcupti.so.12") < place("/my env/site-packages/nvidia/cu13/lib/libcupti.so.13"));
    }
}

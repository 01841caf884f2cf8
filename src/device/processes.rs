//! Names a process without quoting its arguments, which may hold secrets.

use std::ffi::CStr;
use std::os::unix::fs::MetadataExt;

use crate::model::{MAX_NAME_BYTES, clip};

/// For example `python train.py`. `None` for a process that this container cannot see.
pub fn name(pid: u32) -> Option<String> {
    let command_line = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    summarize(&String::from_utf8_lossy(&command_line))
}

/// The login of the process's owner, or the number of one that has none.
pub fn user(pid: u32) -> Option<String> {
    let uid = std::fs::metadata(format!("/proc/{pid}")).ok()?.uid();
    Some(login(uid).unwrap_or_else(|| uid.to_string()))
}

fn login(uid: u32) -> Option<String> {
    let mut entry = std::mem::MaybeUninit::uninit();
    let (mut strings, mut found) = ([0; 4096], std::ptr::null_mut());
    // SAFETY: the pointers are to locals. `found` is null or points to `entry`, whose name is in `strings`.
    let name = unsafe {
        libc::getpwuid_r(uid, entry.as_mut_ptr(), strings.as_mut_ptr(), strings.len(), &mut found);
        CStr::from_ptr(found.as_ref()?.pw_name)
    };
    Some(clip(&name.to_string_lossy(), MAX_NAME_BYTES))
}

fn summarize(command_line: &str) -> Option<String> {
    let file_name = |path: &'_ str| path.rsplit('/').next().unwrap_or_default().to_owned();
    let mut words = command_line.split('\0');
    // A process that has set its own title has all its arguments in the first word.
    let program = file_name(words.next()?.split(' ').next().filter(|program| !program.is_empty())?);
    let script = words.find(|word| !word.starts_with('-')).filter(|word| word.ends_with(".py"));
    Some(clip(
        &script.map_or_else(|| program.clone(), |script| format!("{program} {}", file_name(script))),
        MAX_NAME_BYTES,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_program_and_its_script_are_kept() {
        assert_eq!(
            summarize("/env/bin/python\0-u\0/a/train.py\0--key\0secret\0").unwrap(),
            "python train.py"
        );
        assert_eq!(summarize("./server\0secret\0").unwrap(), "server");
        assert_eq!(summarize("worker --key secret\0").unwrap(), "worker");
        assert_eq!(summarize(""), None);
    }
}

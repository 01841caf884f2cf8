//! Names a process without quoting its arguments, which may hold secrets.

use crate::model::{MAX_NAME_BYTES, clip};

/// For example `python train.py`. `None` for a process that this container cannot see.
pub fn name(pid: u32) -> Option<String> {
    let command_line = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    summarize(&String::from_utf8_lossy(&command_line))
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

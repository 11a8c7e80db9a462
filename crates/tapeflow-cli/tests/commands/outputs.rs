//! What `run` and `grad` may write to.

use std::fs;

use crate::Shell;

fn shell_with_inputs() -> Shell {
    let shell = Shell::new();
    shell.put("in.npy", [("", [1.0, 2.0])]);
    shell
}

fn run(output: &str) -> String {
    format!("run @/module --inputs in.npy --output {output}")
}

#[test]
fn only_an_earlier_output_is_replaced_unasked() {
    let shell = shell_with_inputs();
    for name in ["y.npz", "y.npy", "y.safetensors"] {
        shell.put(name, [("y", [7.0])]);
        shell.fails(&run(name), "--force");
        assert_eq!(shell.get(name, "y"), [7.0]);
        shell.succeeds(&run(&format!("{name} --force")));
        shell.succeeds(&run(name));
        assert_eq!(shell.get(name, "y"), [2.0, 8.0]);
    }
    shell.succeeds("grad @/module --inputs in.npy --output y.npz");
    shell.succeeds(&run("y.npz"));
    shell.fails("run @/module --inputs y.npz --output y.npz", "--force");
    // What `convert` makes of an output is no output.
    assert!(shell.succeeds("convert y.npz kept.safetensors").is_empty());
    shell.fails(&run("kept.safetensors"), "--force");
}

#[test]
fn a_name_that_promises_another_format_is_refused() {
    let shell = shell_with_inputs();
    for name in ["p.xlsx", "p.TXT", "p.dat", "p.json --force"] {
        shell.fails(&run(name), "file cannot be written; name a .npz");
    }
}

#[test]
fn an_output_that_cannot_be_written_is_found_before_the_work() {
    let shell = shell_with_inputs();
    fs::write(shell.path("file"), "mine").unwrap();
    for command in ["run missing --output", "grad missing --output", "convert missing"] {
        shell.fails(&format!("{command} file/out.npz"), "is not a folder");
        shell.fails(&format!("{command} new/{}.npz", "n".repeat(300)), "nnn");
    }
}

#[cfg(unix)]
#[test]
fn force_writes_through_a_link() {
    let shell = shell_with_inputs();
    shell.put("real.npz", [("y", 7)]);
    std::os::unix::fs::symlink("real.npz", shell.path("link.npz")).unwrap();
    shell.fails(&run("link.npz"), "--force");
    shell.succeeds(&run("link.npz --force"));
    assert_eq!(shell.get("real.npz", "y"), [2.0, 8.0]);
    shell.succeeds("convert in.npy link.npz --force");
    assert_eq!(shell.get("real.npz", "in"), [1.0, 2.0]);
    assert!(shell.path("link.npz").is_symlink());
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs `unshare` and user namespaces"]
fn a_mount_point_is_written_to_or_refused_at_the_start() {
    let shell = shell_with_inputs();
    shell.put("d.npz", [("x", [1.0f32, 2.0]), ("y", [1.0, 2.0])]);
    let train = "$0 train $1 --data d.npz --labels y --loss mse --output";
    let script = format!(
        "set -ex
        mkdir roomy small locked; touch file.npz real.npz
        mount -t tmpfs tmpfs roomy
        mount -t tmpfs -o size=8k tmpfs small
        mount -t tmpfs -o ro tmpfs locked
        mount --bind real.npz file.npz
        {train} roomy; {train} roomy --force; $0 show roomy
        {train} small > small.txt 2>&1 && exit 1
        {train} locked > locked.txt 2>&1 && exit 1
        $0 run $1 --inputs in.npy --output file.npz"
    );
    let mut command = std::process::Command::new("unshare");
    command.args(["-rm", "sh", "-c", &script, crate::PROGRAM]).arg(crate::fixture("module"));
    let output = command.current_dir(shell.path("")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    for (name, cause) in [("small.txt", "No space left"), ("locked.txt", "Read-only")] {
        let text = fs::read_to_string(shell.path(name)).unwrap();
        assert!(text.contains(cause) && !text.to_lowercase().contains("epoch"), "{text}");
    }
    assert_eq!(shell.get("real.npz", "y"), [2.0, 8.0]);
}

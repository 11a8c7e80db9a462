use crate::Shell;

#[test]
fn a_device_that_is_not_there_is_refused() {
    let shell = Shell::new();
    assert!(shell.succeeds("devices").starts_with("cpu "));
    shell.fails("show @/module --device tpu", "is not a device");
    let cause = if cfg!(feature = "gpu") { "adapter" } else { "the feature `gpu`" };
    shell.fails("show @/module --device gpu:200", cause);
}

#[cfg(feature = "gpu")]
#[test]
fn a_machine_with_no_gpu_driver_says_what_it_lacks() {
    // No adapter of this API is ever taken.
    let run = Shell::new().command("show @/module --device gpu").env("WGPU_BACKEND", "gl").output();
    let text = String::from_utf8(run.unwrap().stderr).unwrap();
    assert!(text.contains("no adapter was found"), "{text}");
}

#[cfg(feature = "gpu")]
#[test]
fn a_gpu_trains_and_times_what_the_cpu_does() -> tapeflow::Result<()> {
    use crate::training::{TRAIN, line};
    let shell = Shell::new();
    line(&shell)?;
    shell.put("x.npy", [("x", tapeflow::constant([[1f64], [2.0]]))]);
    for device in ["cpu", "gpu"] {
        let placement = format!("--device {device} --strict-placement");
        let records = format!("--logdir {device}-logs --checkpoint-dir {device}-checkpoints");
        shell.succeeds(&format!(
            "{TRAIN} --loss mse --epochs 3 --output {device} {placement} {records}"
        ));
        shell.succeeds(&format!("run {device} --inputs x.npy --output {device}.npz {placement}"));
    }
    let [near, far] = ["cpu.npz", "gpu.npz"].map(|name| shell.get(name, "y")[0]);
    assert!(near > 0.0 && (near - far).abs() < 1e-6 * near, "{near} and {far}");
    assert_eq!(shell.json("bench gpu --inputs x.npy --runs 2 --device gpu")["device"], "gpu:0");
    Ok(())
}

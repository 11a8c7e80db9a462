//! Two hosts, which are two network namespaces with a cable between them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tapeflow_tests::{mpirun, scratch};

use crate::launch;
use crate::prelude::*;
use crate::training::checked_weights;

/// The names of the namespaces, which are removed with it.
struct Hosts([String; 2]);

fn ip(line: &str) -> String {
    let output = Command::new("ip").args(line.split(' ')).output().expect("ip");
    assert!(output.status.success(), "ip {line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

impl Hosts {
    fn new() -> Self {
        let hosts = Self(["a", "b"].map(|host| format!("tapeflow-{}-{host}", std::process::id())));
        let [a, b] = &hosts.0;
        hosts.0.iter().for_each(|host| _ = ip(&format!("netns add {host}")));
        ip(&format!("link add cable netns {a} type veth peer name cable netns {b}"));
        for (number, host) in (1..).zip(&hosts.0) {
            for setting in [
                &format!("address add 10.0.0.{number}/24 dev cable"),
                "link set cable up",
                "link set lo up",
            ] {
                ip(&format!("-n {host} {setting}"));
            }
        }
        hosts
    }

    fn packets(&self) -> usize {
        let count =
            ip(&format!("netns exec {} cat /sys/class/net/cable/statistics/rx_packets", self.0[1]));
        count.trim().parse().unwrap()
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0
            .iter()
            .for_each(|host| _ = Command::new("ip").args(["netns", "delete", host]).status());
    }
}

#[test]
#[ignore = "needs root"]
fn ranks_on_two_hosts_give_the_weights_of_one_process() -> Result<()> {
    let hosts = Hosts::new();
    let [a, b] = &hosts.0;
    for (ranks, places) in
        [(2, "10.0.0.1,10.0.0.2"), (3, "10.0.0.1:2,10.0.0.2"), (4, "10.0.0.1:2,10.0.0.2:2")]
    {
        let folder = scratch();
        // This stands in for ssh. The second host needs a name of its own to be taken for one.
        let remote_shell = folder.path().join("enter");
        let script = format!(
            "#!/bin/sh\nshift\nexec ip netns exec {b} unshare --uts sh -c \"hostname second; $*\"\n"
        );
        fs::write(&remote_shell, script)
            .and(fs::set_permissions(&remote_shell, fs::Permissions::from_mode(0o755)))
            .unwrap();

        let (mut launcher, before) = (Command::new("ip"), hosts.packets());
        launcher
            .args(["netns", "exec", a, "mpirun"])
            .args(mpirun(ranks).get_args())
            .args(["--host", places]);
        launcher
            .args(["--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "--mca", "plm_rsh_agent"])
            .arg(&remote_shell);
        launch(launcher, "train", folder.path()).unwrap_or_else(|message| panic!("{message}"));
        checked_weights(ranks, folder.path())?;
        assert!(hosts.packets() - before > 200, "the steps did not cross the cable");
    }
    Ok(())
}

use tapeflow::io::{self, NamedTensors};
use tapeflow::layers::Dense;
use tapeflow::optimizers::{Adam, Optimizer};
use tapeflow::{Checkpoint, Complex};

use crate::prelude::*;
use crate::{fixture, handover, listing, scratch};

#[test]
fn arrays_are_read_in_any_order_of_axes_and_bytes() -> Result<()> {
    let (arrays, cube) =
        (io::read(fixture("arrays.npz"))?, tf::reshape(tf::range(0, 24, 1), [2, 3, 4]));
    assert_is(&arrays["fortran"], &cube);
    assert_is(&arrays["big_endian"], &cube);
    assert_is(&arrays["big_complex"], tf::cast(cube, DType::Complex128) + Complex::new(0.0, 1.0));
    assert_is(&arrays["scalar"], 1.5);
    assert_eq!(arrays["unicode"].to_vec::<String>()?, ["", "é"]);
    assert_fails(arrays.get("missing"), ErrorKind::NotFound, "\"big_complex\", \"big_endian\"");
    Ok(())
}

#[test]
fn arrays_come_back_from_every_format() -> Result<()> {
    let mut arrays = io::read(fixture("arrays.npz"))?;
    arrays.insert("a/b é", tf::zeros([0, 2], DType::Bool));
    let (folder, _guard) = handover("arrays");
    assert_fails(
        io::write(folder.join("a.safetensors"), &arrays),
        ErrorKind::Unsupported,
        "cannot hold string, as \"unicode\"",
    );
    for name in ["a.npz", "ckpt", "a.safetensors"] {
        if name.ends_with("safetensors") {
            arrays.remove("unicode")?;
        }
        io::write(folder.join(name), &arrays)?;
        let read = io::read(folder.join(name))?;
        assert!(read.names().eq(arrays.names()));
        for (name, array) in &arrays {
            assert_eq!(read[name].spec()?, array.spec()?);
            assert!(tf::reduce_all(tf::equal(&read[name], array), ..).scalar::<bool>()?);
        }
    }
    io::write(folder.join("half.npy"), &[("x", tf::cast([1.5, -2.0], DType::BF16))].into())?;
    assert_eq!(io::read(folder.join("half.npy"))?["half"].to_vec::<f32>()?, [1.5, -2.0]);
    Ok(())
}

#[test]
fn a_write_that_fails_leaves_the_old_file() -> Result<()> {
    let folder = scratch();
    let path = folder.path().join("a.npz");
    io::write(&path, &[("x", 1)].into())?;
    assert_fails(
        io::write(&path, &[("x", "ends in \0")].into()),
        ErrorKind::Unsupported,
        "zero byte",
    );
    assert_eq!((io::read(path)?["x"].scalar::<i32>()?, listing(&folder).len()), (1, 1));
    Ok(())
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    let folder = scratch();
    for name in ["arrays.npz", "weights.safetensors"] {
        let bytes = std::fs::read(fixture(name)).unwrap();
        for len in (0..bytes.len()).step_by(7) {
            std::fs::write(folder.path().join(name), &bytes[..len]).unwrap();
            assert_fails(io::read(folder.path().join(name)), ErrorKind::Damaged, name);
        }
    }
}

#[test]
fn a_module_is_filled_by_name_wholly_or_not_at_all() -> Result<()> {
    let (weights, layers) =
        (io::read(fixture("weights.safetensors"))?, [Dense::new(6, 4)?, Dense::new(4, 1)?]);
    assert_fails(weights.assign_to(&layers), ErrorKind::NotFound, "\"1/kernel\", \"1/bias\"");
    assert_is(layers[0].bias().unwrap(), [0; 4]);
    assert_eq!(weights.assign_partial_to(&layers)?.unused, ["extra"]);
    assert_is(layers[0].call([[0, 0, 0, 0, 0, 1]]), [[21, 22, 23, 24]]);
    assert_fails(
        NamedTensors::from([("kernel", c(0))]).assign_partial_to(&layers),
        ErrorKind::InvalidArgument,
        "could be for",
    );
    Ok(())
}

#[test]
fn a_checkpoint_that_has_been_through_npz_still_restores() -> Result<()> {
    let (folder, w) = (scratch(), v([0, 0]));
    io::write(folder.path().join("a.npz"), &io::read(fixture("run"))?)?;
    io::write(folder.path().join("ckpt"), &io::read(folder.path().join("a.npz"))?)?;
    let adam = Adam::new(std::slice::from_ref(&w), 0.5)?;
    Checkpoint::new().track("w", &w).track("opt", &adam).restore(&folder)?;
    assert_is(adam.slot(&w, "m").unwrap(), [0.2, 0.4]);
    Ok(())
}

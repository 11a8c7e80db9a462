use std::fs;

use tapeflow::io::{self, Format, Metadata, NamedTensors, Source};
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

#[test]
fn an_npy_header_of_python_2_is_read() -> Result<()> {
    let folder = scratch();
    let header = "{u'descr': u'|u1', 'fortran_order': False, 'shape': (2L, 3L), }      \n";
    let bytes =
        [b"\x93NUMPY\x01\0", &[header.len() as u8, 0][..], header.as_bytes(), &[1, 2, 3, 4, 5, 6]];
    // NumPy goes by a file's first bytes, whatever its name.
    for name in ["old.npy", "old.npz"] {
        fs::write(folder.path().join(name), bytes.concat()).unwrap();
        assert_is(&io::read(folder.path().join(name))?["old"], [[1, 2, 3], [4, 5, 6]]);
    }
    Ok(())
}

#[test]
fn an_npy_header_in_native_order_with_a_line_end_of_windows_is_read() -> Result<()> {
    let folder = scratch();
    let header = "{'descr': '=i2', 'fortran_order': False, 'shape': (2,), }\r\n";
    let bytes =
        [b"\x93NUMPY\x01\0", &[header.len() as u8, 0][..], header.as_bytes(), &[1, 0, 0, 1]];
    fs::write(folder.path().join("a.npy"), bytes.concat()).unwrap();
    assert_is(&io::read(folder.path().join("a.npy"))?["a"], [1, 256]);
    Ok(())
}

/// Reads an npy file of this header, whose elements are the bytes 1, 0, 0 and 1.
fn read_npy(header: &str) -> Result<Tensor> {
    let len = (header.len() as u32).to_le_bytes();
    let bytes = [b"\x93NUMPY\x02\0", &len[..], header.as_bytes(), &[1, 0, 0, 1]].concat();
    io::read(Source::file("a.npy", bytes))?.remove("a")
}

#[test]
fn an_npy_header_may_be_any_spelling_of_its_dictionary() -> Result<()> {
    for header in [
        r#"{"shape":[1,2],"fortran_order":True,"descr":"<i2"}"#,
        "{ 'descr' : '<i2' ,\n\t'fortran_order' : False , 'shape' : ( 1 , 2 , ) , }",
        r"{'by': {'it\'s}': (None, -1.5)}, 'descr': '<i2', 'fortran_order': False, 'shape': (1, 2)}",
    ] {
        assert_is(read_npy(header)?, [[1, 256]]);
    }
    Ok(())
}

#[test]
fn what_is_wrong_with_an_npy_header_is_named() {
    use ErrorKind::{Damaged, Unsupported};
    let nested = "(".repeat(100_000);
    for (descr, order, shape, kind, part) in [
        ("'<i2'", "False", "(-2,)", Damaged, "\"shape\""),
        ("'<i2'", "False", "2", Damaged, "\"shape\""),
        ("'<i2'", "0", "(2,)", Damaged, "\"fortran_order\""),
        ("None", "False", "(2,)", Damaged, "\"descr\""),
        ("'|i2'", "False", "(2,)", Damaged, "not a dtype"),
        ("'<i2", "False", "(2,)", Damaged, "not a dictionary"),
        ("'<i2'", "False", "(1 2)", Damaged, "not a dictionary"),
        ("'<i2'", "False", "(2,)}", Damaged, "not a dictionary"),
        ("'<i2'", "False", &nested, Damaged, "not a dictionary"),
        ("'|O'", "False", "(2,)", Unsupported, "dtype |O"),
        ("'<M8[ns]'", "False", "(2,)", Unsupported, "dtype <M8[ns]"),
        ("'<f16'", "False", "(2,)", Unsupported, "dtype <f16"),
        ("[('x', '<i2', (2,))]", "False", "(1,)", Unsupported, "records"),
    ] {
        let header = format!("{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}}}");
        assert_fails(read_npy(&header), kind, part);
    }
}

#[test]
fn the_arrays_of_safetensors_must_fit_their_shapes_and_follow_one_another() -> Result<()> {
    let read = |second: &str| {
        let first = r#""a": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}"#;
        let header = format!(r#"{{"__metadata__": null, {first}, "b": {{{second}}}}}"#);
        let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[7, 8, 0, 1, 0]];
        io::read(Source::file("x.safetensors", bytes.concat()))
    };
    assert_is(&read(r#""dtype": "I16", "shape": [], "data_offsets": [2, 4]"#)?["b"], 256);
    for wrong in [
        r#""dtype": "I16", "shape": [], "data_offsets": [1, 3]"#,
        r#""dtype": "I16", "shape": [], "data_offsets": [3, 5]"#,
        r#""dtype": "I16", "shape": [], "data_offsets": [4, 2]"#,
        r#""dtype": "I16", "shape": [2], "data_offsets": [2, 4]"#,
        r#""dtype": "I16", "shape": [4294967296, 4294967296], "data_offsets": [2, 2]"#,
        r#""shape": [], "data_offsets": [2, 4]"#,
    ] {
        assert_fails(read(wrong), ErrorKind::Damaged, "\"b\"");
    }
    let eight_bits = read(r#""dtype": "F8_E5M2", "shape": [2], "data_offsets": [2, 4]"#);
    assert_fails(eight_bits, ErrorKind::Unsupported, "F8_E5M2");
    Ok(())
}

#[test]
fn safetensors_keeps_metadata_and_the_other_formats_refuse_it() -> Result<()> {
    let (folder, arrays) = (scratch(), NamedTensors::from([("a", [1, 2])]));
    let metadata = Metadata::from([("note".into(), "é\n\"".into())]);
    let path = folder.path().join("a.safetensors");
    Format::Safetensors.write_with_metadata(&path, &arrays, &metadata)?;
    assert_eq!(Format::Safetensors.read_metadata(&path)?, metadata);
    for format in [Format::Npy, Format::Npz, Format::Checkpoint] {
        let written = format.write_with_metadata(folder.path().join("b"), &arrays, &metadata);
        assert_fails(written, ErrorKind::Unsupported, "metadata");
    }
    Ok(())
}

#[test]
fn an_output_is_told_from_other_files() -> Result<()> {
    let (folder, arrays) = (scratch(), NamedTensors::from([("a", [1, 2])]));
    for path in ["a.npy", "a.npz", "a.safetensors"].map(|name| folder.path().join(name)) {
        let format = Format::of(&path);
        assert!(!format.is_output(&path));
        format.write(&path, &arrays)?;
        assert!(!format.is_output(&path));
        format.write_output(&path, &arrays)?;
        assert!(format.is_output(&path) && format.read_metadata(&path)?.is_empty());
        assert_is(&io::read(path)?["a"], [1, 2]);
    }
    assert!(!Format::Npz.is_output(fixture("arrays.npz")));
    Ok(())
}

#[test]
fn sharded_safetensors_are_read_by_their_index_or_their_folder() -> Result<()> {
    let folder = scratch();
    let (index, [first, second]) = (
        folder.path().join("model.safetensors.index.json"),
        [1, 2].map(|number| format!("model-0000{number}-of-00002.safetensors")),
    );
    io::write(folder.path().join(&first), &[("a", 1), ("b", 2)].into())?;
    assert!(io::read(&folder).is_err());
    io::write(folder.path().join(&second), &[("b", 0), ("c", 3)].into())?;
    let read = |places: serde_json::Value| {
        let text = serde_json::json!({"metadata": {"total_size": 12}, "weight_map": places});
        // An editor may have added the mark of Unicode.
        fs::write(&index, format!("\u{feff}{text}")).unwrap();
        io::read(&index)
    };
    let by_index = read(serde_json::json!({"a": first, "b": first, "c": second}))?;
    for tensors in [by_index, io::read(&folder)?] {
        assert_is(tf::stack(tensors.iter().map(|(_, tensor)| tensor), 0), [1, 2, 3]);
    }
    assert_fails(read(serde_json::json!({"a": second})), ErrorKind::Damaged, "lacks it");
    assert_fails(read(serde_json::json!({"a": "gone"})), ErrorKind::NotFound, "gone");
    assert_fails(read(serde_json::json!({"a": "../a"})), ErrorKind::Io, "outside its folder");
    assert_fails(read(serde_json::json!(null)), ErrorKind::Damaged, "weight_map");
    assert_fails(io::write(&index, &[("a", 1)].into()), ErrorKind::Unsupported, "index of shards");
    Ok(())
}

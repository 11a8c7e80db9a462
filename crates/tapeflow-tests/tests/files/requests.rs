//! Models that parse what they are sent, and the ops that do so. TensorFlow wrote the samples.

use std::fs;

use tapeflow::saved_model::SavedModel;
use tapeflow::{Graph, Module, Session, io};

use crate::prelude::*;
use crate::{fixture, scratch};

fn sample(name: &str) -> Vec<u8> {
    fs::read(fixture(&format!("samples/{name}"))).unwrap()
}

fn request(files: &[Vec<u8>]) -> Tensor {
    let files: Vec<Box<[u8]>> = files.iter().map(|file| file[..].into()).collect();
    Tensor::from_slice(&files, [files.len()]).unwrap()
}

fn ask(model: &SavedModel, signature: &str, x: impl tf::IntoTensor) -> Result<Tensor> {
    model.signature(signature)?.call([("x", x)])?.remove("y")
}

fn parsers() -> SavedModel {
    SavedModel::load(fixture("parsers")).unwrap()
}

#[test]
fn images_have_tensorflows_pixels() -> Result<()> {
    let expected = io::read(fixture("pixels.npz"))?;
    assert_eq!(expected.names().len(), 5);
    for (name, pixels) in expected.iter() {
        let image = io::decode_image(io::read_file(fixture(&format!("samples/{name}")))?, 3);
        assert_eq!((image.dims()?, image.as_slice::<u8>()?), (pixels.dims()?, pixels.as_slice()?));
    }
    Ok(())
}

#[test]
fn sound_has_its_samples_and_its_rate() -> Result<()> {
    let [sound, rate] = tf::audio::decode_wav(io::read_file(fixture("samples/a.wav"))?);
    assert_eq!(
        (sound.dims()?, sound.as_slice::<f32>()?),
        (&[2, 2][..], &[0.0, 0.5, -1.0, 0.25][..])
    );
    assert_eq!(rate.scalar::<i32>()?, 8000);
    Ok(())
}

#[test]
fn damaged_bytes_are_an_error_that_names_their_row() {
    let model = parsers();
    let pairs = [("image", "a.jpg"), ("image", "a.png"), ("image", "a.gif"), ("image", "a.bmp")];
    let others = ["example", "sequence", "csv", "gzip"].map(|name| (name, name));
    for (signature, name) in pairs.into_iter().chain(others) {
        let whole = sample(name);
        let rows = request(&[whole.clone(), whole.clone(), whole[..whole.len() / 2].to_vec()]);
        assert_fails(ask(&model, signature, &rows), ErrorKind::Damaged, "row 2");
        let _tape = GradientTape::new();
        assert_fails(ask(&model, signature, &rows), ErrorKind::Damaged, "row 2");
    }
}

#[test]
fn an_image_that_declares_a_huge_size_is_refused() {
    let patched = |name, at: usize, size: &[u8]| {
        let mut file = sample(name);
        file[at..][..size.len()].copy_from_slice(size);
        file
    };
    let after = |name, mark: &[u8]| {
        sample(name).windows(mark.len()).position(|own| own == mark).unwrap() + mark.len()
    };
    let mut png = patched("a.png", 16, &[0, 1, 0, 0, 0, 1, 0, 0]);
    let mut checksum = flate2::Crc::new();
    checksum.update(&png[12..29]);
    png[29..33].copy_from_slice(&checksum.sum().to_be_bytes());
    let files = [
        png,
        patched("a.jpg", after("a.jpg", b"\xff\xc0") + 3, &[0x7f, 0, 0x7f, 0]),
        patched("a.gif", after("a.gif", b",\0\0\0\0"), &[0xff; 4]),
        patched("a.bmp", 18, &[0, 0, 1, 0, 0, 0, 1, 0]),
    ];
    for file in files {
        let image = io::decode_image(request(&[file]).slice(s![0]), 0);
        assert_fails(image.check(), ErrorKind::TooLarge, "past 2²⁹ samples");
    }
}

#[test]
fn a_gif_has_an_axis_of_frames_where_the_trace_expected_none() -> Result<()> {
    let model = parsers();
    assert_eq!(ask(&model, "animation", request(&[sample("a.png")]))?.dims()?, [9, 14, 3]);
    assert_eq!(ask(&model, "animation", request(&[sample("a.gif")]))?.dims()?, [2, 9, 14, 3]);
    Ok(())
}

#[test]
fn ops_on_strings_are_compiled_with_the_rest() -> Result<()> {
    let model = parsers();
    for (signature, name) in [("image", "a.jpg"), ("example", "example"), ("count", "csv")] {
        let (answer, profile) =
            tf::profiler::profile(|| ask(&model, signature, request(&[sample(name)])));
        assert_eq!(answer.map(|_| profile.untraced().count())?, 0);
    }
    Ok(())
}

#[test]
fn a_sparse_output_is_its_three_parts() -> Result<()> {
    let parts = parsers().signature("example")?.call([("x", request(&[sample("example")]))])?;
    assert_eq!(parts["y"].to_vec::<i64>()?, [0, 0, 0, 1]);
    assert_eq!(parts["y_1"].to_vec::<String>()?, ["é", ""]);
    assert_eq!(parts["y_2"].to_vec::<i64>()?, [1, 2]);
    Ok(())
}

#[test]
fn a_mutable_table_does_what_a_map_does_and_is_saved_with_its_contents() -> Result<()> {
    let (folder, mut model, mut rng) =
        (scratch(), parsers(), tapeflow_tests::damage::Rng::with_seed(0));
    let mut counts = std::collections::BTreeMap::from([("old".to_owned(), 7i64)]);
    for round in 0..300 {
        let mut words: Vec<_> = (0..rng.usize(..40)).map(|_| rng.u8(..150).to_string()).collect();
        words.extend((round % 7 == 0).then(|| "old".into()));
        words.sort();
        words.dedup();
        let x = Tensor::from_slice(&words, [words.len()])?;
        if round % 3 == 2 {
            counts.retain(|word, _| !words.contains(word));
            assert_eq!(ask(&model, "forget", x)?.scalar::<i64>()?, counts.len() as i64);
        } else {
            let bump = |word| *counts.entry(word).and_modify(|count| *count += 1).or_insert(1);
            assert_eq!(
                ask(&model, "count", x)?.to_vec::<i64>()?,
                words.into_iter().map(bump).collect::<Vec<_>>()
            );
        }
        if round % 100 == 50 {
            model.save(&folder)?;
            model = SavedModel::load(&folder)?;
        }
    }
    Ok(())
}

#[test]
fn a_checkpoint_of_a_model_holds_its_tables() -> Result<()> {
    let (folder, [model, fresh]) = (scratch(), [parsers(), parsers()]);
    ask(&model, "count", ["new", "old"])?;
    assert!(model.trainable_variables().is_empty());
    tf::Checkpoint::new().track("model", &model).write(folder.path().join("ckpt"))?;
    tf::Checkpoint::new().track("model", &fresh).restore(folder.path().join("ckpt"))?;
    assert_eq!(ask(&fresh, "count", ["old", "new"])?.to_vec::<i64>()?, [9, 2]);
    Ok(())
}

#[test]
fn a_graph_as_text_is_the_graph() -> Result<()> {
    let [binary, text] =
        ["frozen.pb", "frozen.pbtxt"].map(|name| Graph::import(fixture(name)).unwrap());
    let listed = |graph: &Graph| format!("{:?}", graph.imported_nodes().collect::<Vec<_>>());
    assert_eq!(listed(&binary), listed(&text));

    let file = |text: &'static str| io::Source::file("a.pbtxt", text.as_bytes());
    let by_hand = r#"
        # Every liberty that the format allows.
        node: < name: 'n' "um", op: "Const"; attr [{ key: "value" value { tensor {
            dtype: DT_FLOAT tensor_shape { dim { size: 0x3 } } float_val: [1.5f, -inf] float_val: 1e3
        }}}] >
        node { name: "text" op: "Const" attr { key: "value" value { tensor {
            dtype: 7 string_val: "\303\xa9\u00e9\n\"" }}}}"#;
    let graph = Graph::import(file(by_hand))?;
    let value = |name| Session::new(&graph).run(graph.tensor(name)?, &[]);
    assert_eq!(value("num")?.to_vec::<f32>()?, [1.5, f32::NEG_INFINITY, 1e3]);
    assert_eq!(value("text")?.scalar::<String>()?, "éé\n\"");
    assert_fails(
        Graph::import(file("node {\n nmae: 'a' }")),
        ErrorKind::Damaged,
        "\"nmae\", in line 2",
    );
    let too_wide = Graph::import(file("node { attr { value { tensor { int_val: 4294967297 }}}}"));
    assert_fails(too_wide, ErrorKind::Damaged, "4294967297");
    Ok(())
}

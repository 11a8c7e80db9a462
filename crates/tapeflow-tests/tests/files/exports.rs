//! Whole models are exported, and held against themselves. The tests under `handover` hold
//! TensorFlow against the same answers.

use tapeflow::io::{self, NamedTensors};
use tapeflow::layers::{BatchNorm, Conv2D, Dense, Dropout, Embedding, LayerNorm};
use tapeflow::nn::{self, Mask, Padding};
use tapeflow::optimizers::{Adagrad, Adam, AdamW, Optimizer, RmsProp, Sgd};
use tapeflow::saved_model::{Exporter, SavedModel};
use tapeflow::{Module, TensorSpec};

use crate::prelude::*;
use crate::{handover, listing, scratch};

/// `x`, `y`, and the gradients of the sum of the squares of `y`.
fn answers(
    module: &impl Module,
    x: Tensor,
    call: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<NamedTensors> {
    let tape = GradientTape::persistent();
    let floats: Vec<_> = [&x].into_iter().filter(|x| x.dtype().is_floating()).collect();
    tape.watch(&floats);
    let y = call(&x)?;
    let loss = tf::square(&y);
    let mut answers = NamedTensors::from([("x", &x), ("y", &y)]);
    tape.gradient(&loss, &floats)?.iter().for_each(|slope| answers.insert("input/x", slope));
    for (path, variable) in
        module.named_variables().iter().filter(|(_, variable)| variable.trainable())
    {
        answers.insert(format!("variable/{path}"), tape.gradient(&loss, variable)?);
    }
    Ok(answers)
}

#[track_caller]
fn assert_agree(found: &NamedTensors, expected: &NamedTensors) {
    assert!(found.names().eq(expected.names()));
    for (name, expected) in expected.iter().filter(|(name, _)| *name != "x") {
        let [found, expected] = [&found[name], expected].map(|x| tf::cast(x, DType::F64));
        let scale: f64 = tf::reduce_max(tf::abs(&expected), ..).scalar().unwrap();
        tf::debugging::assert_near(found, expected, 1e-4 * scale + 1e-5, name).unwrap();
    }
}

fn export(
    name: &str,
    module: &impl Module,
    example: impl Fn(usize) -> Tensor,
    call: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<()> {
    let ((folder, _guard), one) = (handover(&format!("models/{name}")), example(1));
    // The sizes that change with the batch are left open.
    let other = example(5);
    let sizes = one.dims()?.iter().zip(other.dims()?);
    let sizes: Vec<_> =
        sizes.map(|(&own, &other)| if own == other { own as i64 } else { -1 }).collect();
    Exporter::new(module)
        .signature("serving_default", [("x", TensorSpec::new(one.dtype(), sizes))], |inputs| {
            Ok([("y", call(&inputs["x"])?)])
        })?
        .save(folder.join("model"))?;
    let model = SavedModel::load(folder.join("model"))?;
    for batch in [1, 5] {
        let expected = answers(module, example(batch), &call)?;
        let loaded = |x: &Tensor| model.signature("serving_default")?.call([("x", x)])?.remove("y");
        assert_agree(&answers(&model, expected["x"].clone(), loaded)?, &expected);
        io::write(folder.join(format!("batch_{batch}.npz")), &expected)?;
    }
    Ok(())
}

fn noise(shape: impl Into<tf::DynamicShape>) -> Tensor {
    tf::random::normal(shape, 0.0, 1.0, DType::F32)
}

#[test]
fn a_convolutional_network_is_exported() -> Result<()> {
    tf::random::set_seed(1);
    let net = (
        Conv2D::new(3, 4, [3, 3])?,
        BatchNorm::new(4)?,
        Variable::new(noise([2, 2, 4, 2]))?,
        Dense::new(32, 3)?,
    );
    net.1.moving_mean().assign(noise([4]))?;
    export(
        "cnn",
        &net,
        |batch| noise([batch, 10, 9, 3]),
        |x| {
            let maps = nn::max_pool2d(
                nn::relu(net.1.call(net.0.call(x), false)),
                [2, 2],
                [2, 2],
                Padding::Same,
            );
            let maps = nn::avg_pool2d(
                nn::depthwise_conv2d(maps, &net.2, [1, 1], Padding::Same),
                [2, 2],
                [2, 2],
                Padding::Valid,
            );
            Ok(nn::softmax(net.3.call(tf::reshape(maps, [x.dim(0), 32.into()])), -1))
        },
    )
}

#[test]
fn sequential_models_are_exported() -> Result<()> {
    use tapeflow::layers::*;

    tf::random::set_seed(3);
    let vision = Sequential::builder([6, 6, 4])
        .layer(ZeroPadding::new([[1, 0], [0, 1]]))
        .with(|channels| SeparableConv2D::new(channels, 4, [2, 2]))
        .with(|channels| GroupNorm::builder(channels, 2).center(false).build())
        .with(|channels| PReLU::new([channels]))
        .average_pooling([2, 2])
        .layer(UpSampling::new([2, 2]))
        .layer(Cropping::new([[1, 1], [2, 0]]))
        .with(|channels| Conv2D::builder(channels, 4, [2, 2]).groups(2).build())
        .flatten()
        .dense(3)
        .build()?;
    let images = |batch| noise([batch, 6, 6, 4]);
    export("vision", &vision, images, |x| Ok(vision.forward(x.clone(), Mode::Inference)))?;

    let text = Sequential::builder([-1])
        .layer(Embedding::builder(4, 3).mask_zero(true).build()?)
        .with(|width| Bidirectional::of(|| GRU::builder(width, 2).return_sequences(true).build()))
        .with(RmsNorm::new)
        .global_average_pooling()
        .dense(2)
        .build()?;
    let ids = |batch| tf::random::uniform([batch, 3], 0, 4, DType::I32);
    export("text", &text, ids, |x| Ok(text.forward(x.clone(), Mode::Inference)))
}

#[test]
fn recurrent_layers_are_exported_for_any_length() -> Result<()> {
    use tapeflow::layers::*;

    tf::random::set_seed(4);
    let net = Sequential::builder([-1, 3])
        .with(|width| LSTM::builder(width, 4).return_sequences(true).build())
        .with(|width| Bidirectional::of(|| GRU::new(width, 2)))
        .dense(2)
        .build()?;
    let sequences = |batch| noise([batch, batch + 2, 3]);
    export("lstm", &net, sequences, |x| Ok(net.forward(x.clone(), Mode::Inference)))
}

#[test]
fn a_model_is_exported_with_its_preprocessing_of_text() -> Result<()> {
    use tapeflow::strings::{self, Unit};

    tf::random::set_seed(5);
    let vocabulary = tf::lookup::StaticVocabularyTable::new(["", "the", "été", "the cat"], 3)?;
    let words = Embedding::new(vocabulary.size(), 2)?;
    let lines = ["The cat, the hat!", "", "ÉTÉ", "a b c d e f g", " the\tend "];
    let lines = |batch| tf::constant(&lines[..batch]);
    export("words", &words, lines, |x| {
        let plain = strings::regex_replace(strings::lower(x, Unit::Utf8Char), r"\pP", "");
        let grams = strings::ngrams(&strings::split(plain, ""), &[1, 2], " ");
        Ok(words.call(grams.with_values(vocabulary.lookup(grams.values())).to_tensor(0, Some(6))))
    })
}

#[test]
fn a_model_is_exported_with_its_preprocessing_of_images() -> Result<()> {
    use tapeflow::image::{self, Fill, ResizeMethod::*, ResizeOptions};

    tf::random::set_seed(6);
    let dense = Dense::new(3, 2)?;
    let files = |batch| io::encode_png(tf::random::uniform([batch, 9, 8, 3], 0, 255, DType::U8));
    export("photos", &dense, files, |x| {
        let smaller = ResizeOptions::default().method(Lanczos3).antialias(true);
        let photos = tf::map_fn(
            |file| Ok(image::resize_with(io::decode_image(file, 3), [5, 5], smaller)),
            x.clone(),
        )?;
        let shear = [[1.0, 0.3, -0.4, 0.1, 1.0, 0.2, 0.0, 0.0]];
        let photos = image::projective_transform(photos / 255, shear, Bilinear, Fill::Reflect);
        Ok(dense.call(image::adjust_hue(photos, 0.2)))
    })
}

#[test]
fn a_transformer_is_exported() -> Result<()> {
    #[derive(Module)]
    struct Transformer {
        tokens: Embedding,
        norms: [LayerNorm; 2],
        layers: Vec<Dense>,
    }
    tf::random::set_seed(2);
    let layers = [(8, 24), (8, 16), (16, 8), (8, 11)]
        .map(|(inputs, units)| Dense::new(inputs, units).unwrap())
        .into();
    let net = Transformer {
        tokens: Embedding::new(11, 8)?,
        norms: [LayerNorm::new(8)?, LayerNorm::new(8)?],
        layers,
    };
    export(
        "transformer",
        &net,
        |batch| tf::random::uniform([batch, 6], 0, 11, DType::I32),
        |tokens| {
            let x = net.tokens.call(tokens);
            let heads = tf::transpose(
                tf::reshape(net.layers[0].call(net.norms[0].call(&x)), [-1, 6, 3, 2, 4]),
                [2, 0, 3, 1, 4],
            );
            let [q, k, v] = [0, 1, 2].map(|part| heads.slice(s![part]));
            let x = tf::reshape(
                tf::transpose(nn::attention(q, k, v, Mask::Causal), [0, 2, 1, 3]),
                [-1, 6, 8],
            ) + x;
            let x = net.layers[2].call(nn::gelu(net.layers[1].call(net.norms[1].call(&x)))) + x;
            Ok(nn::log_softmax(net.layers[3].call(x), -1))
        },
    )
}

#[test]
fn loops_and_branches_are_exported() -> Result<()> {
    tf::random::set_seed(3);
    let cell = Dense::new(3, 3)?;
    export(
        "loops",
        &cell,
        |batch| noise([batch, 4, 3]),
        |x| {
            let states = tf::scan(
                |h, row| Ok(tf::tanh(cell.call(h) + row)),
                tf::transpose(x, [1, 0, 2]),
                tf::zeros_like(x.slice(s![.., 0])),
            )?;
            let halve = |(count, h): (Tensor, Tensor)| {
                let h = tf::cond(
                    tf::equal(&count % 2, 0),
                    || Ok(tf::sin(&h) * 0.5),
                    || Ok(cell.call(&h) * 0.25),
                )?;
                Ok((count + 1, h))
            };
            let is_large = |(_, h): &(Tensor, Tensor)| Ok(tf::greater(tf::norm(h, ..), 0.3));
            Ok(tf::while_loop((tf::constant(0), tf::reduce_sum(states, 0)), is_large, halve)?.1)
        },
    )
}

#[test]
fn training_steps_are_exported_with_their_effects_in_order() -> Result<()> {
    tf::random::set_seed(4);
    let net = (Dense::new(3, 2)?, BatchNorm::new(2)?, Dropout::new(0.3)?, v([[1, 2], [3, 4]]));
    let weights = [net.0.kernel().clone(), net.1.gamma().clone()];
    let optimizers: [Box<dyn Optimizer>; 8] = [
        Box::new(Sgd::new(&weights, 0.1)?.momentum(0.9).nesterov(true).clip_value(0.2)),
        Box::new(Adam::new(&weights, 0.1)?.amsgrad(true).clip_norm(0.5)),
        Box::new(AdamW::new(&weights, 0.1)?.global_clip_norm(0.5)),
        Box::new(RmsProp::new(&weights, 0.01)?.momentum(0.5).centered(true)),
        Box::new(Adagrad::new(&weights, 0.1)?),
        Box::new(tf::optimizers::Muon::new(&weights, 0.01)?),
        Box::new(
            Adam::new(&weights, 0.1)?
                .gradient_accumulation_steps(2)
                .dynamic_loss_scale_from(2.0, 2),
        ),
        Box::new(Sgd::new(&weights, 0.1)?.use_ema(true).ema_overwrite_frequency(2)),
    ];
    let step = |x: &Tensor| -> Result<_> {
        for optimizer in &optimizers {
            let tape = GradientTape::new();
            let y = net.2.call(net.1.call(net.0.call(x), true), true);
            optimizer.apply(&tape.gradient(tf::sin(y * &net.3.value().slice(s![0])), &weights)?)?;
        }
        net.3
            .scatter_mul([1, 1], 0.9)
            .and(net.3.scatter_max([0], 1.5))
            .and(net.3.assign_slice(s![1, 0], 1))?;
        tf::raw_ops::resource_apply_gradient_descent(&net.3, 0.1, &net.3)?;
        tf::debugging::assert_all_finite(x, "x")?;
        Ok(net.0.call(x) * net.1.moving_variance() + tf::reduce_sum(&net.3, 0))
    };
    let ((folder, _guard), x) = (handover("steps"), noise([6, 3]));
    Exporter::new(&(&net, &optimizers))
        .signature("step", [("x", TensorSpec::new(DType::F32, [-1, 3]))], |inputs| {
            Ok([("y", step(&inputs["x"])?)])
        })?
        .save(folder.join("model"))?;
    let expected =
        NamedTensors::from([("x", x.clone()), ("first", step(&x)?), ("second", step(&x)?)]);
    io::write(folder.join("steps.npz"), &expected)?;

    let model = SavedModel::load(folder.join("model"))?;
    let loaded = || model.signature("step")?.call([("x", &x)])?.remove("y");
    assert_agree(
        &[("x", x.clone()), ("first", loaded()?), ("second", loaded()?)].into(),
        &expected,
    );
    assert_fails(model.signature("step")?.call([("x", &x / 0)]), ErrorKind::AssertionFailed, "x");
    Ok(())
}

#[test]
fn an_export_has_tensorflows_files_and_only_what_its_module_holds() -> Result<()> {
    let (folder, w, stranger) =
        (scratch(), v(2), Variable::builder(c(3)).name("stranger").build()?);
    let scaled = |by: &Variable| {
        Exporter::new(&w).signature("s", [("x", TensorSpec::new(DType::F32, []))], |inputs| {
            Ok([("y", &inputs["x"] * by)])
        })
    };
    assert_fails(scaled(&stranger), ErrorKind::InvalidArgument, "\"stranger:0\" is used, but");
    scaled(&w)?.save(&folder)?;
    assert_eq!(listing(&folder), ["saved_model.pb", "variables"]);
    assert_eq!(
        listing(folder.path().join("variables")),
        ["variables.data-00000-of-00001", "variables.index"]
    );
    Ok(())
}

/// TensorFlow reads these too, in the tests under `handover`.
#[test]
fn a_variables_aggregation_and_synchronization_are_kept() -> Result<()> {
    use tf::{Aggregation as How, Synchronization as When};
    let roles = [
        (When::Auto, How::None),
        (When::None, How::OnlyFirstReplica),
        (When::OnWrite, How::Sum),
        (When::OnRead, How::Mean),
    ];
    let variables = roles.map(|(when, how)| {
        Variable::builder(1f32).synchronization(when).aggregation(how).build().unwrap()
    });
    let (folder, _guard) = crate::handover("roles");
    Exporter::new(&variables)
        .signature("add", [("x", TensorSpec::new(DType::F32, []))], |inputs| {
            variables[2].assign_add(&inputs["x"]).map(|()| [("y", variables[2].value())])
        })?
        .save(&folder)?;

    let role = |variable: &Variable| (variable.synchronization(), variable.aggregation());
    let model = SavedModel::load(&folder)?;
    assert!(model.variables().iter().map(role).eq(roles));
    assert_eq!(model.trainable_variables().len(), 3);
    assert_is(&model.signature("add")?.call([("x", 2)])?["y"], 3);
    let keras = SavedModel::load(crate::fixture("keras_2"))?.named_variables();
    assert_eq!(
        role(&keras.iter().find(|(key, _)| key.ends_with("moving_mean")).unwrap().1),
        roles[3]
    );
    Ok(())
}

#[test]
fn a_recorded_device_that_the_machine_lacks_is_no_error() -> Result<()> {
    let ((path, _temporary), w) = (handover("devices"), v([1, 2]));
    let double = |_: &tf::io::NamedTensors| Ok([("y", &w * 2)]);
    let exporter = Exporter::new(&w).variable_devices(true);
    exporter.signature("serving_default", [] as [(&str, TensorSpec); 0], double)?.save(&path)?;

    // Each view names the device once.
    let mut bytes = std::fs::read(path.join("saved_model.pb")).unwrap();
    for _ in 0..2 {
        let at = bytes.windows(5).position(|name| name == b"CPU:0").unwrap();
        bytes[at..at + 5].copy_from_slice(b"GPU:9");
    }
    std::fs::write(path.join("saved_model.pb"), bytes).unwrap();

    let options = tf::saved_model::LoadOptions::default().variable_devices(true);
    let loaded = SavedModel::load_with(&path, options)?.variables().remove(0);
    assert_eq!(loaded.device(), tf::Device::Cpu);
    assert_is(&loaded, [1, 2]);
    Ok(())
}

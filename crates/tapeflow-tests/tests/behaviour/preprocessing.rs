//! The public ops on text and images. The conformance cases hold their values against TensorFlow's;
//! these hold what only a Rust program can reach.

use tapeflow::RaggedTensor;
use tapeflow::image::{self, Fill, ResizeMethod::*, ResizeOptions};
use tapeflow::lookup::{StaticHashTable, StaticVocabularyTable};
use tapeflow::strings::{self, Unit};

use crate::prelude::*;

#[test]
fn equal_strings_are_equal_wherever_they_were_made() -> Result<()> {
    let made =
        tf::concat([strings::lower(["A", "b", ""], Unit::Byte), tf::constant(["a", "", "b"])], 0);
    assert_eq!(tf::equal(&made, "a").to_vec::<bool>()?, [true, false, false, true, false, false]);
    assert!(tf::equal(made.slice(s![2]), tf::zeros([], DType::String)).scalar::<bool>()?);
    let [distinct, places] = tf::unique(made);
    assert_eq!(distinct.to_vec::<String>()?, ["a", "b", ""]);
    assert_eq!(places.to_vec::<i32>()?, [0, 1, 2, 0, 2, 1]);
    Ok(())
}

#[test]
fn writing_to_strings_leaves_their_earlier_values_alone() -> Result<()> {
    let (names, mut expected) =
        (Variable::new(["a", "b", "c"])?, ["a", "b", "c"].map(String::from));
    let mut earlier = Vec::new();
    for step in 0..40 {
        earlier.extend((step % 9 == 0).then(|| (names.value(), expected.clone())));
        expected[step % 3] = step.to_string();
        names.scatter_update([step % 3], [&*expected[step % 3]])?;
        assert_eq!(names.value().to_vec::<String>()?, expected);
    }
    earlier
        .into_iter()
        .for_each(|(value, expected)| assert_eq!(value.to_vec::<String>().unwrap(), expected));
    Ok(())
}

#[test]
fn text_becomes_numbers_alike_eagerly_and_traced() -> Result<()> {
    let vocabulary = StaticVocabularyTable::new(["", "to", "be", "to be"], 1)?;
    let numbers = |lines: Tensor| {
        let grams = strings::ngrams(&strings::split(strings::strip(lines), " "), &[1, 2], " ");
        Ok(grams.with_values(vocabulary.lookup(grams.values())).to_tensor(-1, None))
    };
    let lines = tf::constant(["to be", " or ", ""]);
    for found in [numbers(lines.clone())?, tf::function(numbers).call(lines)?] {
        assert_eq!(found.to_vec::<i64>()?, [1, 2, 3, 4, -1, -1, 0, -1, -1]);
    }
    Ok(())
}

#[test]
fn bad_text_and_bad_tables_are_refused_with_the_cause() {
    let numbers = strings::to_number([["1", "2"], ["3", "4,5"]], DType::F32);
    assert_fails(numbers.check(), ErrorKind::Damaged, "\"4,5\" is not a number of f32, in row 1");
    assert_fails(
        strings::regex_replace("a", "(a", "").check(),
        ErrorKind::InvalidArgument,
        "unclosed group",
    );
    assert_fails(
        strings::regex_replace("a", "a", r"\1").check(),
        ErrorKind::InvalidArgument,
        "names no group",
    );
    assert_fails(
        strings::to_hash_bucket_fast("a", 0).check(),
        ErrorKind::InvalidArgument,
        "0 buckets",
    );
    assert_fails(strings::split([1], "").values().check(), ErrorKind::DType, "string");
    assert_fails(
        StaticHashTable::new(["a", "a"], [1, 2], 0),
        ErrorKind::InvalidArgument,
        "two values",
    );
    assert_fails(
        StaticVocabularyTable::new(["a", "a"], 1),
        ErrorKind::InvalidArgument,
        "entries 0 and 1",
    );
    let rows = RaggedTensor::from_row_splits([1, 2], [0, 3]);
    assert_fails(rows.to_tensor(0, None).check(), ErrorKind::InvalidArgument, "row splits");
}

#[test]
fn a_table_may_repeat_an_entry_or_have_none() -> Result<()> {
    let repeated = StaticHashTable::new([3i64, 5, 3], ["c", "e", "c"], "?")?;
    assert_eq!(
        (repeated.size(), repeated.lookup([5, 4]).to_vec::<String>()?),
        (2, vec!["e".into(), "?".into()])
    );
    let empty = StaticHashTable::new(tf::zeros([0], DType::String), tf::zeros([0], DType::I32), 9)?;
    assert_eq!(empty.lookup(["", "a"]).to_vec::<i32>()?, [9, 9]);
    Ok(())
}

#[test]
fn ops_on_images_have_the_gradients_of_finite_differences() -> Result<()> {
    let photo = tf::random::stateless_uniform([1, 5, 6, 3], [1, 2], 0.1, 0.9, DType::F64);
    let turn = [[0.9, 0.3, -0.45, -0.2, 1.1, 0.35, 0.01, 0.0]];
    let ops: [&dyn Fn(Tensor) -> Tensor; 8] = [
        &|x| image::resize(x, [3, 8], Area),
        &|x| {
            image::resize_with(x, [2, 9], ResizeOptions::default().method(Lanczos3).antialias(true))
        },
        &|x| image::projective_transform(x, turn, Bilinear, Fill::Reflect),
        &|x| image::projective_transform(x, turn, Nearest, Fill::Constant(c(1.0))),
        &|x| image::crop_and_resize(x, [[0.1, -0.2, 0.8, 0.7]], [0], [3, 3], Bilinear, 0),
        &|x| image::adjust_saturation(image::adjust_hue(x, 0.3), 0.5),
        &|x| image::hsv_to_rgb(image::rgb_to_hsv(x) * 0.9),
        &|x| image::rgb_to_grayscale(image::adjust_contrast(image::adjust_brightness(x, 0.1), 2)),
    ];
    for op in ops {
        tf::debugging::check_gradients(|x| Ok(op(x[0].clone())), std::slice::from_ref(&photo), 2)?;
    }
    Ok(())
}

#[test]
fn bytes_keep_their_range_through_a_change_of_colour() -> Result<()> {
    let photo = tf::constant([[[0u8, 100, 255]]]);
    assert_eq!(image::adjust_brightness(&photo, 0.2).to_vec::<u8>()?, [51, 151, 255]);
    assert_eq!(image::adjust_hue(&photo, 1.0 / 3.0).to_vec::<u8>()?, [255, 0, 100]);
    assert_eq!(image::convert_image_dtype(photo, DType::F32).to_vec::<f32>()?[2], 1.0);
    Ok(())
}

#[test]
fn each_image_of_a_batch_is_cropped_and_flipped_by_a_draw_of_its_own() -> Result<()> {
    tf::random::set_seed(0);
    let photos = tf::broadcast_to(tf::reshape(tf::range(0, 6, 1), [2, 3, 1]), [400, 2, 3, 1]);
    let varied = image::random_flip_left_right(image::random_crop(&photos, [1, 2]));
    let mut pairs = varied.as_slice::<i32>()?.as_chunks::<2>().0.to_vec();
    pairs.sort();
    pairs.dedup();
    assert_eq!(pairs, [[0, 1], [1, 0], [1, 2], [2, 1], [3, 4], [4, 3], [4, 5], [5, 4]]);
    let [tops, _] = tf::unique(image::random_flip_up_down(&photos).slice(s![.., 0, 0, 0]));
    assert_eq!(tf::sort(tops, 0, tf::Direction::Ascending).to_vec::<i32>()?, [0, 3]);
    assert_fails(image::random_crop(photos, [3, 1]).check(), ErrorKind::Shape, "larger than");
    Ok(())
}

#[test]
fn strings_that_threads_share_keep_their_order_and_their_rows() -> Result<()> {
    let mut numbers: Vec<_> = (0..20_000).map(|number| number.to_string()).collect();
    let lines = strings::join([tf::constant(&numbers), tf::constant("x!")], " ");
    let words =
        strings::split(strings::regex_replace(strings::upper(lines, Unit::Byte), "!", ""), "");
    let firsts = words.to_tensor("", None).slice(s![.., 0]);
    assert!(strings::to_number(firsts, DType::I32).to_vec::<i32>()?.into_iter().eq(0..20_000));
    let are_letters = tf::equal(words.values(), "X").to_vec::<bool>()?;
    assert_eq!(are_letters, [false, true].repeat(20_000));

    (numbers[15_000], numbers[19_000]) = ("many".into(), "more".into());
    assert_fails(strings::to_number(numbers, DType::I32).check(), ErrorKind::Damaged, "row 15000");
    Ok(())
}

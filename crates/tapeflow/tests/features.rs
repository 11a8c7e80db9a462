//! What a build with `--no-default-features` does. In any other build there is nothing to test.

#![cfg(not(any(feature = "fft", feature = "linalg", feature = "regex")))]

use tapeflow::{self as tf, ErrorKind};

#[test]
fn an_op_whose_feature_is_off_fails_with_the_features_name() {
    let x = tf::constant([[2.0f32, 1.0], [1.0, 3.0]]);
    let [singular_values, ..] = tf::linalg::svd(&x, false);
    let results = [
        ("linalg", tf::linalg::inv(&x)),
        ("linalg", singular_values),
        ("fft", tf::signal::rfft(&x, [2])),
        ("regex", tf::strings::regex_full_match("a", "a+")),
    ];
    for (feature, result) in results {
        let error = result.check().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains(&format!("the feature `{feature}`")), "{error}");
    }
    assert_eq!(tf::matmul(&x, &x).to_vec::<f32>().unwrap(), [5.0, 5.0, 5.0, 10.0]);
}

use tapeflow_kernels::philox::Philox;

use crate::use_three_threads;

/// The known answers that Random123 publishes for Philox 4x32-10.
#[test]
fn the_generator_gives_the_published_answers() {
    let zeros = Philox { counter: 0, key: 0 };
    assert_eq!(zeros.blocks(), [[0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]]);
    let ones = Philox { counter: u128::MAX, key: u64::MAX };
    assert_eq!(ones.blocks(), [[0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]]);
}

#[test]
fn a_parallel_fill_is_the_blocks_in_order() {
    use_three_threads();
    // The counter carries into its upper half on the way.
    let start = Philox { counter: u128::from(u64::MAX) - 100, key: 7 };
    let mut found = vec![0; 20_003];
    start.map(&mut found, |[word]| word);
    let expected = (0..).flat_map(|count| start.skip(count).blocks::<1>()[0]);
    assert!(found.into_iter().eq(expected.take(20_003)));
}

//! How fast the simulator runs, with every check on: `cargo bench -p ulpine-sim`.

use std::error::Error;
use std::time::Instant;

use half::f16;
use ulpine_kernel::hopper::*;
use ulpine_kernel::prelude::*;
use ulpine_sim::{Launch, Memory, Program};

const SIDE: u32 = 256;
const ELEMENTS: u32 = 1 << 20;
const REPEATS: usize = 7;

type Body = fn(Global<f32>, Global<f32>);

fn scale(out: Global<f32>, x: Global<f32>) {
    let index = block_index() * 256 + thread_index();
    out.at(index).store(x.at(index).load_with(Access::ReadOnly) * 2.0);
}

/// A·Aᵀ in tiles of 128×128×8, with 8×8 outputs a thread.
fn fma_product(out: Global<f32>, x: Global<f32>) {
    let (thread, tiles) = (thread_index(), ["a", "b"].map(|name| shared_array::<f32>(name, 8 * 128)));
    let origins = [block_index() / (SIDE / 128) * 128, block_index() % (SIDE / 128) * 128];
    let corners = [thread / 16 * 8, thread % 16 * 8];
    let sums = [[(); 8]; 8].map(|row| row.map(|()| Var::new(0f32)));
    range(0, SIDE).step_by(8).run(|depth| {
        for (tile, origin) in tiles.into_iter().zip(origins) {
            let (row, k) = (thread / 2, thread % 2 * 4);
            for (i, value) in (0..).zip(x.at((origin + row) * SIDE + depth + k).load_vector(4, Access::ReadOnly)) {
                tile.at((k + i) * 128 + row).store(value);
            }
        }
        sync_block();
        for k in 0..8 {
            let [a, b] = [0, 1].map(|side| {
                [0, 4]
                    .map(|half| tiles[side].at(corners[side]).plus(k * 128 + half).load_vector(4, Access::Plain))
                    .concat()
            });
            for (row, a) in sums.iter().zip(a) {
                row.iter().zip(&b).for_each(|(sum, b)| sum.update(|sum| a.mul_add(*b, sum)));
            }
        }
        sync_block();
    });
    for (i, row) in (0..).zip(sums) {
        let start = out.at((origins[0] + corners[0] + i) * SIDE + origins[1] + corners[1]);
        (0..).zip(row).for_each(|(j, sum)| start.plus(j).store(sum));
    }
}

/// As many matrix instructions as three products of that size take.
fn tensor_product(out: Global<f32>, x: Global<f32>) {
    let (tile, full) = (shared_array::<f16>("tile", 128 * 16), Mbarrier::array("full", 1));
    when(thread_index().eq(0), || {
        full.init(1);
        full.arrive_expecting(4096);
        full.bulk_copy(tile, x.cast_pointer(), 4096, None);
    });
    sync_block();
    full.wait(0);
    let sums = Accumulator::new(128);
    let operand = MmaOperand {
        base: tile.cast_pointer_to(DType::F16),
        offset: 0,
        layout: MmaLayout::Cores { row_stride: 256, k_stride: 128 },
    };
    mma_fence(&[&sums]);
    for_range(0, 3 * SIDE / 16, |step| sums.mma(operand, operand, step.gt(0)));
    mma_commit();
    mma_wait(0, &[&sums]);
    (0..).zip(sums.values()).for_each(|(i, sum)| out.at((block_index() * 64 + i) * 256 + thread_index()).store(sum));
}

fn main() -> Result<(), Box<dyn Error>> {
    let target = Target::named("sm_90a").ok_or("no such target")?;
    let (mut memory, bytes) = (Memory::new(1 << 30), 4 * ELEMENTS as usize);
    let buffers = [memory.allocate(bytes)?, memory.allocate(bytes)?];
    memory.write(buffers[1], bytes)?.fill(0x3c);
    let kernels: [(&str, Body, u32, u32, &str); 3] = [
        ("scale", scale, ELEMENTS / 256, ELEMENTS, "elements"),
        ("fma_product", fma_product, 4, SIDE.pow(3), "products"),
        ("tensor_product", tensor_product, 4, 3 * SIDE.pow(3), "products"),
    ];
    for (name, body, blocks, work, unit) in kernels {
        let kernel = build(name, target, Block::of(256), || body(pointer_param("out"), pointer_param("x")))?;
        let program = Program::load(&kernel)?;
        let mut seconds = f64::INFINITY;
        for _ in 0..REPEATS {
            let start = Instant::now();
            program.run(&mut memory, Launch::of(blocks), &buffers)?;
            seconds = seconds.min(start.elapsed().as_secs_f64());
        }
        println!("{name:16}{:8.1} ms{:8.0} million {unit} a second", seconds * 1e3, f64::from(work) / seconds / 1e6);
    }
    Ok(())
}

// usage: gloo_allreduce RANK RANKS FOLDER
//
// Checks three of Gloo's collectives over its ibverbs transport. The ranks meet in FOLDER.
#include <gloo/allreduce_halving_doubling.h>
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/barrier_all_to_all.h>
#include <gloo/broadcast_one_to_all.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/ibverbs/device.h>

#include <cstdlib>
#include <iostream>
#include <numeric>
#include <vector>

using namespace gloo; // which its GLOO_ENFORCE needs

constexpr int COUNT = 1 << 18;

// Gloo aborts if a collective is destroyed with a send in flight, and its own barrier leaves some.
// A pair's sends complete in order, so this one leaves none.
struct DrainingBarrier : BarrierAllToAll {
    using BarrierAllToAll::BarrierAllToAll;

    void run() override
    {
        BarrierAllToAll::run();
        for (auto &buffer : sendBuffers_)
            buffer->waitSend();
    }
};

// Element i starts as rank + i on each rank, and must end as first + i * step.
template <template <typename> class Collective>
static void check(const std::shared_ptr<gloo::Context> &context, int first, int step)
{
    std::vector<int> data(COUNT);
    Collective<int> collective(context, {data.data()}, COUNT);
    DrainingBarrier barrier(context);

    for (int round = 0; round < 5; round++) {
        std::iota(data.begin(), data.end(), context->rank);
        barrier.run();
        collective.run();
        for (int i = 0; i < COUNT; i++)
            GLOO_ENFORCE_EQ(data[i], first + i * step);
    }
    barrier.run();
}

int main(int argc, char **argv)
{
    GLOO_ENFORCE_EQ(argc, 4);
    int rank = std::stoi(argv[1]), ranks = std::stoi(argv[2]);
    auto device = transport::ibverbs::CreateDevice({"verbena0", 1, 0});
    auto context = std::make_shared<rendezvous::Context>(rank, ranks);
    rendezvous::FileStore store(argv[3]);

    context->connectFullMesh(store, device);
    check<AllreduceRingChunked>(context, ranks * (ranks - 1) / 2, ranks);
    check<AllreduceHalvingDoubling>(context, ranks * (ranks - 1) / 2, ranks);
    check<BroadcastOneToAll>(context, 0, 1);
    std::cout << "rank " << rank << " verified" << std::endl;
    // Gloo would destroy each QP while its own thread may still be posting a receive to it.
    std::_Exit(0);
}

// Graphs, built node by node or captured from streams. What is captured becomes a chain.
#include <pthread.h>

#include "driver/driver.h"

namespace {

using Actions = std::shared_ptr<const std::vector<Action>>;

struct Graph : Object {
    static constexpr Kind KIND = GRAPH;
    struct Node {
        Action action;
        std::vector<Handle> followers;
        size_t dependencies;
    };
    std::map<Handle, Node> nodes;

    Handle add(Action action, const Handle* dependencies, size_t count) {
        require(dependencies || !count);
        for (size_t i = 0; i < count; i++) require(nodes.count(dependencies[i]));
        Handle handle = driver.next_handle += 16;
        for (size_t i = 0; i < count; i++) nodes[dependencies[i]].followers.push_back(handle);
        return nodes[handle] = {std::move(action), {}, count}, handle;
    }

    // Of the nodes that are ready the newest goes first, so that a missing dependency shows.
    Actions in_order() const {
        auto order = std::make_shared<std::vector<Action>>();
        std::map<Handle, size_t> met;
        std::vector<Handle> ready;
        for (auto& [handle, node] : nodes)
            if (!node.dependencies) ready.push_back(handle);
        while (!ready.empty()) {
            const Node& node = nodes.at(ready.back());
            ready.pop_back();
            order->push_back(node.action);
            for (Handle follower : node.followers)
                if (++met[follower] == nodes.at(follower).dependencies) ready.push_back(follower);
        }
        return order;
    }
};

struct GraphExec : Object {
    static constexpr Kind KIND = GRAPH_EXEC;
    Actions actions;
};

struct KernelNode {
    Handle function;
    Dim grid, block;
    u32 shared;
    void **parameters, **extra;
};

thread_local int thread_mode = GLOBAL;

}  // namespace

void invalidate(Capture& capture, Result result) {
    capture.invalid = true;
    throw result;
}

void forbid_during_capture() {
    if (thread_mode == RELAXED) return;
    for (auto& capture : driver.captures)
        if (capture->thread == pthread_self() ? capture->mode != RELAXED : capture->mode == GLOBAL && thread_mode == GLOBAL)
            invalidate(*capture, ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

void end_capture(std::shared_ptr<Capture> capture) {
    for (Stream* stream : capture->streams) stream->capture = nullptr, stream->captured.clear();
    capture->ended = true;
    std::erase(driver.captures, capture);
}

EXPORT Result cuStreamBeginCapture_v2(Handle handle, int mode) {
    CALL(INITIALISED, {
        auto stream = find_stream(handle);
        require(mode >= GLOBAL && mode <= RELAXED);
        require(stream != stream->context->legacy, ERROR_STREAM_CAPTURE_UNSUPPORTED);
        require(!stream->capture, ERROR_ILLEGAL_STATE);
        driver.captures.push_back(stream->capture = std::make_shared<Capture>(Capture{{}, {stream.get()}, mode, pthread_self()}));
    });
}

EXPORT Result cuStreamEndCapture(Handle handle, Handle* graph) {
    CALL(INITIALISED, {
        auto stream = find_stream(handle);
        auto capture = stream->capture;
        if (graph) *graph = 0;
        require(bool(capture), ERROR_ILLEGAL_STATE);
        if (capture->streams[0] != stream.get()) invalidate(*capture, ERROR_STREAM_CAPTURE_UNMATCHED);
        require(capture->mode == RELAXED || capture->thread == pthread_self(), ERROR_STREAM_CAPTURE_WRONG_THREAD);
        bool joined = true;
        for (Stream* other : capture->streams) joined &= stream->captured[other] == other->captured[other];
        end_capture(capture);
        require(!capture->invalid, ERROR_STREAM_CAPTURE_INVALIDATED);
        require(joined, ERROR_STREAM_CAPTURE_UNJOINED);
        if (!graph) return;
        auto chain = create<Graph>(graph);
        Handle last = 0;
        for (Action& action : capture->actions) last = chain->add(std::move(action), &last, last != 0);
    });
}

EXPORT Result cuStreamIsCapturing(Handle handle, int* status) {
    CALL(INITIALISED, {
        auto capture = find_stream(handle)->capture;
        require(status), *status = !capture ? 0 : capture->invalid ? 2 : 1;
    });
}

EXPORT Result cuThreadExchangeStreamCaptureMode(int* mode) {
    CALL(INITIALISED, { require(mode && *mode >= GLOBAL && *mode <= RELAXED), std::swap(*mode, thread_mode); });
}

EXPORT Result cuGraphCreate(Handle* graph, u32 flags) { CALL(CONTEXT, { require(!flags), create<Graph>(graph); }); }

EXPORT Result cuGraphAddKernelNode_v2(Handle* node, Handle graph, const Handle* dependencies, size_t count, const KernelNode* kernel) {
    CALL(CONTEXT, {
        require(node && kernel);
        Action launch = prepare_launch(kernel->function, kernel->grid, kernel->block, kernel->shared, kernel->parameters, kernel->extra);
        *node = find<Graph>(graph)->add(launch, dependencies, count);
    });
}

EXPORT Result cuGraphInstantiateWithFlags(Handle* executable, Handle graph, u64 flags) {
    CALL(CONTEXT, {
        Actions actions = find<Graph>(graph)->in_order();
        require(flags <= 1), create<GraphExec>(executable)->actions = actions;
    });
}

EXPORT Result cuGraphUpload(Handle executable, Handle stream) { CALL(CONTEXT, { find<GraphExec>(executable), find_stream(stream); }); }

EXPORT Result cuGraphLaunch(Handle executable, Handle handle) {
    CALL(CONTEXT, {
        auto stream = find_stream(handle);
        Actions actions = find<GraphExec>(executable)->actions;
        if (stream->capture) invalidate(*stream->capture, ERROR_STREAM_CAPTURE_UNSUPPORTED);
        enqueue(stream, [actions] {
            for (const Action& action : *actions) action();
        });
        value("graph_launches")++;
    });
}

EXPORT Result cuGraphDestroy(Handle handle) { CALL(INITIALISED, { find<Graph>(handle), driver.objects.erase(handle); }); }
EXPORT Result cuGraphExecDestroy(Handle handle) { CALL(INITIALISED, { find<GraphExec>(handle), driver.objects.erase(handle); }); }

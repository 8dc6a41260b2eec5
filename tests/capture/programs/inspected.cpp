#include <mutex>
#include <thread>

volatile double sink;
std::mutex mutex;

struct Solver {
    virtual ~Solver() {}
    virtual void prepare(int n) = 0;
    virtual void advance(int n) = 0;
};

struct Euler : Solver {
    void prepare(int n) override { for (int i = 0; i < n; i++) sink = sink / 3; }
    void advance(int n) override { for (int i = 0; i < n; i++) sink = sink + 2; }
};

__attribute__((noinline)) void guarded(int n) { for (int i = 0; i < n; i++) sink = sink * 2; }
Solver *volatile solver = new Euler;

int main(int argc, char **) {
    std::thread other([argc] {
        std::lock_guard<std::mutex> hold(mutex);
        guarded(argc);
    });
    solver->prepare(argc);
    for (int i = 0; i < argc; i++)
        for (int j = 0; j < argc; j++) solver->advance(argc);
    other.join();
}

<?php

// Orders in PostgreSQL or MariaDB, behind examples/laravel/fence.php. Its folder is the app's root.

use Illuminate\Foundation\Application;
use Illuminate\Foundation\Bootstrap;
use Illuminate\Http\Request;
use Illuminate\Support\Facades\DB;
use Illuminate\Support\Facades\Queue;
use Illuminate\Support\Facades\Route;

require 'Illuminate/autoload.php';
require getenv('FENCE');
chdir(getenv('FOLDER'));
@mkdir('bootstrap/cache', recursive: true);

class Kernel extends Illuminate\Foundation\Http\Kernel
{
    protected $middleware = [App\Http\Middleware\Fence::class];

    protected $bootstrappers = [Bootstrap\HandleExceptions::class, Bootstrap\RegisterFacades::class, Bootstrap\BootProviders::class];
}

class Errors extends Illuminate\Foundation\Exceptions\Handler
{
    protected function shouldReturnJson($request, Throwable $e)
    {
        return true;
    }
}

class Order extends Illuminate\Database\Eloquent\Model
{
    public $timestamps = false;

    protected $guarded = [];
}

class Receipt implements Illuminate\Contracts\Queue\ShouldQueue
{
    use Illuminate\Bus\Queueable, Illuminate\Foundation\Bus\Dispatchable;
}

class UniqueReceipt extends Receipt implements Illuminate\Contracts\Queue\ShouldBeUnique
{
}

class Orders
{
    private string $item;

    public function __invoke(Request $request)
    {
        $this->item = $request->json('item');

        return $this->{$request->query('how', 'plain')}();
    }

    private function stallAt($point)
    {
        if (request()->query('stall') == $point) {
            for (touch("at-$this->item"); file_exists('stall'); clearstatcache()) {
                usleep(100_000);
            }
        }
    }

    private function place($suffix = '') { return tap(Order::create(['item' => $this->item.$suffix])->id, fn () => $this->stallAt('inside')); }
    private function addAnn() { DB::table('customers')->insert(['name' => 'ann']); }
    private function status($status) { return response()->json((object) [], $status); }
    private function catching($work) { rescue($work, null, false); }

    private function placed($id)
    {
        return response()->json(['id' => $id, 'item' => $this->item], 201, ['Location' => "/orders/$id"])->cookie('a', '1')->cookie('b', '2');
    }

    private function loseAnOrder() { $this->catching(fn () => DB::transaction(fn () => [$this->place('-lost'), $this->addAnn()])); }

    private function plain() { return $this->placed(DB::transaction(fn () => $this->place())); }
    private function bare() { return $this->placed($this->place()); }
    private function rollback() { $this->loseAnOrder(); $this->stallAt('between'); return $this->bare(); }
    private function early() { $this->place('-first'); $this->stallAt('between'); return $this->bare(); }
    private function nested() { return DB::transaction(function () { $this->loseAnOrder(); return $this->bare(); }); }
    private function function() { return $this->placed(DB::selectOne('SELECT place(?) AS id', [$this->item])->id); }
    private function stubborn() { return rescue(fn () => $this->plain(), fn () => $this->bare(), false); }
    private function conflict() { $this->catching(fn () => $this->addAnn()); return $this->status(409); }
    private function swallowed() { DB::transaction(fn () => $this->catching(fn () => $this->addAnn())); return $this->status(409); }
    private function refused() { DB::table('customers')->count(); return $this->status(403); }
    private function forbidden() { $this->place(); abort(403); }
    private function bug() { DB::transaction(fn () => $this->late_bug()); }
    private function late_bug() { $this->place(); throw new Exception('a bug in the controller'); }
    private function uncommittable() { return DB::transaction(function () { DB::insert("INSERT INTO coupons VALUES ('used')"); return $this->bare(); }); }
    private function elsewhere() { return $this->placed(DB::connection('other')->table('orders')->insertGetId(['item' => $this->item])); }
    private function driver() { DB::purge(); return $this->bare(); }
    private function streamed() { return response()->stream(fn () => print($this->place()), 201); }

    // With one rollback too many, as in a catch block that comes after the commit.
    private function dry() { DB::beginTransaction(); $this->place(); DB::rollBack(); DB::rollBack(); return $this->status(200); }

    private function strict()
    {
        $isolate = fn () => DB::statement('SET TRANSACTION ISOLATION LEVEL SERIALIZABLE');
        DB::getDriverName() == 'mysql' and $isolate();

        return DB::transaction(function () use ($isolate) { DB::getDriverName() == 'pgsql' and $isolate(); return $this->bare(); });
    }

    private function by_hand()
    {
        DB::unprepared('BEGIN');
        $this->place('-lost');
        DB::unprepared('ROLLBACK');
        DB::unprepared('BEGIN');

        return tap($this->bare(), fn () => DB::unprepared('/* done; */ commit;'));
    }

    private function script()
    {
        return tap($this->bare(), fn () => DB::unprepared(DB::getDriverName() == 'mysql' ? 'CREATE TABLE IF NOT EXISTS notes (id int)' : 'SELECT 1; COMMIT'));
    }

    private function hushed() { return rescue(fn () => $this->script(), fn () => $this->placed(0), false); }
    private function procedure() { DB::unprepared('CALL commit_an_order()'); return $this->bare(); }

    private function recheck()
    {
        DB::table('customers')->count();
        $this->stallAt('between');

        return Order::exists() ? $this->status(409) : $this->bare();
    }

    private function unique() { UniqueReceipt::dispatch()->onConnection('files')->onQueue($this->item); return $this->bare(); }
    private function unique_later() { DB::afterCommit(function () { UniqueReceipt::dispatch()->onConnection('files')->onQueue($this->item); }); return $this->bare(); }
    private function after_response() { app()->terminating(fn () => touch("job-$this->item")); return $this->item == 'fails' ? $this->status(500) : $this->bare(); }

    // A cart can be ordered once.
    private function checkout()
    {
        $session = tap(app('session')->driver(), fn ($one) => $one->setId(str_repeat('a', 40)));
        if ($session->start() && $session->has('ordered')) {
            return $this->status(409);
        }
        $session->put('ordered', $id = $this->place());
        $session->save();

        return $this->item == 'fails' ? $this->status(500) : $this->placed($id);
    }

    private function reconnect()
    {
        $this->catching(fn () => DB::transaction(fn () => [$this->place('-lost'), $this->stallAt('between'), $this->place('-lost')]));
        DB::reconnect();

        return $this->bare();
    }

    // Laravel runs it again after a deadlock.
    private function deadlock()
    {
        return DB::transaction(function () {
            DB::table('customers')->where('name', 'ann')->lockForUpdate()->get();
            $this->stallAt('between');
            $this->catching(fn () => DB::table('customers')->insert(['name' => 'bob']));

            return $this->bare();
        }, 3);
    }

    private function job($queue = 'files')
    {
        $id = $this->place();
        Receipt::dispatch()->onConnection($queue)->onQueue($this->item);
        $this->stallAt('between');

        return $this->item == 'fails' ? $this->status(500) : $this->placed($id);
    }

    private function table_job() { return $this->job('table'); }
}

// A queue in another system, which takes `after_commit` as Redis's and SQS's do.
class FileQueue extends Illuminate\Queue\NullQueue implements Illuminate\Queue\Connectors\ConnectorInterface
{
    public function connect(array $config) { return tap($this, fn () => $this->dispatchAfterCommit = $config['after_commit'] ?? null); }
    public function push($job, $data = '', $queue = null) { return $this->enqueueUsing($job, $this->createPayload($job, $queue), $queue, null, fn () => touch("job-$queue")); }
}

$database = ['url' => preg_replace('/^mariadb/', 'mysql', getenv('DATABASE_URL'))];
$driver = str_starts_with($database['url'], 'mysql') ? 'mysql' : 'pgsql';
$database += ['driver' => $driver, 'charset' => $driver == 'mysql' ? 'utf8mb4' : 'utf8'];
$app = new Application(getcwd());
$app->instance('env', 'production');
$app->instance('config', new Illuminate\Config\Repository([
    'cache' => ['default' => 'file', 'stores' => ['file' => ['driver' => 'file', 'path' => getcwd().'/cache']]],
    'database' => ['default' => $driver, 'connections' => [$driver => $database, 'other' => $database]],
    'logging' => ['default' => 'file', 'channels' => ['file' => ['driver' => 'single', 'path' => getenv('LOG')]]],
    'queue' => ['connections' => ['files' => ['driver' => 'files'], 'table' => ['driver' => 'database', 'table' => 'jobs', 'queue' => 'default']]],
    'services' => ['oncegate' => ['token' => getenv('SETTLE_TOKEN'), 'paths' => '#^/orders$#']],
    'session' => ['driver' => 'file', 'files' => getcwd(), 'lifetime' => 60, 'cookie' => 's', 'path' => '/', 'domain' => null, 'secure' => false],
    'view' => ['paths' => [], 'compiled' => getcwd()],
]));
$app->singleton(Illuminate\Contracts\Debug\ExceptionHandler::class, Errors::class);
foreach (['Bus', 'Cache', 'Cookie', 'Database', 'Filesystem', 'Queue', 'Session', 'View'] as $name) {
    $app->register("Illuminate\\$name\\{$name}ServiceProvider");
}
$app->booted(function () {
    Queue::extend('files', fn () => new FileQueue);
    Route::post('/orders', Orders::class);
});
$kernel = $app->make(Kernel::class);
$kernel->terminate($request = Request::capture(), $kernel->handle($request)->send());
